"""What ``hydra/launcher=gpusession`` does. Hydra finds it through ``hydra_plugins``."""

import copy
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import (
    JobReturn,
    JobStatus,
    configure_log,
    filter_overrides,
    run_job,
    setup_globals,
)
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, open_dict, read_write

from .._jobs.executor import Executor, imported_frameworks
from .._jobs.naming import Alias

__all__: list[str] = []

_log = logging.getLogger(__name__)


class Sweep:
    """One executor serves all of a sweeper's batches, so that the imports are done once."""

    def __init__(
        self,
        options: Mapping[str, Any],
        context: HydraContext,
        function: TaskFunction,
        config: DictConfig,
    ) -> None:
        self._context, self._function, self._config = context, function, config
        preload = options["preload"]
        preload = [*imported_frameworks(), __name__] if preload is None else preload
        self._pool = Executor(**{**options, "preload": preload})

    def launch(self, batch: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        os.makedirs(str(self._config.hydra.sweep.dir), exist_ok=True)
        _log.info(f"Launching {len(batch)} jobs with gpusession, as many at once as fit")
        configs = [self._compose(overrides, n) for n, overrides in enumerate(batch, first_number)]
        state = Singleton.get_state()
        with ExitStack() as on_error:
            on_error.enter_context(self._pool)  # At Ctrl-C, this ends the jobs.
            futures = []
            for overrides, config in zip(batch, configs, strict=True):
                run = functools.partial(_run, self._context, self._function, config, state)
                call = Alias(run, self._function, filter_overrides(overrides))
                futures.append(self._pool.submit(call))
            results = list(map(_result, futures, configs))
            on_error.pop_all()
        return results

    def _compose(self, overrides: Sequence[str], number: int) -> DictConfig:
        _log.info(f"\t#{number} : {' '.join(filter_overrides(overrides))}")
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
        return config


def _run(
    context: HydraContext, function: TaskFunction, config: DictConfig, state: object
) -> JobReturn:
    Singleton.set_state(state)
    setup_globals()
    job = run_job(
        task_function=function,
        config=config,
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
        hydra_context=context,
    )
    if job.status is JobStatus.FAILED:  # The history and ``mem="auto"`` have to see the error.
        raise job._return_value
    return job


def _result(future: Future[JobReturn], config: DictConfig) -> JobReturn:
    """Hydra raises only the first failure of a sweep, so each one is logged here."""
    if (error := future.exception()) is None:
        return future.result()
    _log.error(f"Job #{config.hydra.job.num} has failed: {type(error).__name__}: {error}")
    own_part = copy.deepcopy(config)
    with read_write(own_part), open_dict(own_part):
        del own_part["hydra"]
    job = JobReturn(list(config.hydra.overrides.task), own_part, config, status=JobStatus.FAILED)
    job.task_name, job.return_value = config.hydra.job.name, error
    return job
