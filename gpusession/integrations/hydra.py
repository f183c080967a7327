"""What ``hydra/launcher=gpusession`` does. Hydra finds it through ``hydra_plugins``."""

import copy
import functools
import logging
import os
import pickle
import re
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any, cast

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
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from .._caps import console
from .._claim.endings import ending_of, exit_code_of
from .._claim.process import PROCESS
from .._executor.executor import Executor
from .._executor.naming import Alias
from .._executor.sending import script
from .._executor.setup.libraries import imported_frameworks
from ._remote import dumps_for_launcher

__all__: list[str] = []

_log = logging.getLogger(__name__)
_PIN = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
#: The attribute in which a job's error carries Hydra's own record of that job.
_JOB = "_gpusession_job"


class Sweep:
    """Its executors serve all of a sweeper's batches, so that the imports are done once."""

    def __init__(self, context: HydraContext, function: TaskFunction, config: DictConfig) -> None:
        self._context, self._function, self._config = context, function, config
        self._pools: dict[str, Executor] = {}

    def launch(self, batch: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        os.makedirs(str(self._config.hydra.sweep.dir), exist_ok=True)
        _log.info(f"Launching {len(batch)} jobs with gpusession, as many at once as fit")
        configs = [self._compose(overrides, n) for n, overrides in enumerate(batch, first_number)]
        pools = [self._pool_for(config, imported_frameworks()) for config in configs]
        shared = self._context, self._function, Singleton.get_state()
        with ExitStack() as on_error:
            for pool in self._pools.values():
                on_error.enter_context(pool)  # At Ctrl-C, this ends the jobs.
            futures = []
            for overrides, config, pool in zip(batch, configs, pools, strict=True):
                run = functools.partial(_run, *shared, config, _targets_in_script(config))
                own = filter_overrides(overrides)
                futures.append(pool.submit(Alias(run, self._function, own, " ".join(own))))
            results = list(map(_result, futures, configs))
            on_error.pop_all()
        return results

    def _compose(self, overrides: Sequence[str], number: int) -> DictConfig:
        _log.info(f"\t#{number} : {' '.join(filter_overrides(overrides))}")
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config), read_write(config.hydra.job.env_set):
            config.hydra.job.id, config.hydra.job.num = str(number), number
            for name in _PIN:
                if name in config.hydra.job.env_set.keys():  # noqa: SIM118 (`in` would resolve it.)
                    del config.hydra.job.env_set[name]
                    console.warn(
                        f"{name} is left out of hydra.job.env_set, since each job is pinned to the "
                        "GPU of its lease. To choose among GPUs, set hydra.launcher.devices."
                    )
        return config

    def _pool_for(self, config: DictConfig, frameworks: Sequence[str]) -> Executor:
        """Jobs differ in their options if one of these refers to the rest of the config."""
        options: Any = OmegaConf.to_container(config.hydra.launcher, resolve=True)
        del options["_target_"]
        if options["preload"] is None:
            options["preload"] = [*frameworks, __name__]
        if repr(options) not in self._pools:
            self._pools[repr(options)] = Executor(**options)
        return self._pools[repr(options)]


def _targets_in_script(config: DictConfig) -> list[object]:
    """Returns the script's classes and functions that the config names, as in a ``_target_``."""
    names = re.findall(r"\b__main__\.(\w+)", str(OmegaConf.to_container(config)))
    return [script.find(name) for name in names]


def _run(
    context: HydraContext,
    function: TaskFunction,
    state: object,
    config: DictConfig,
    targets: Sequence[object],
) -> bytes:
    """By arriving here, the *targets* have taken their places in ``__main__``."""
    Singleton.set_state(state)
    setup_globals()
    job = run_job(
        task_function=_with_clean_exit_as_success(function),
        config=config,
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
        hydra_context=context,
    )
    if job.status is JobStatus.FAILED:  # The history and ``mem="auto"`` have to see the error.
        error = job._return_value
        if _will_be_retried(error):
            _log.warning("The job has run out of memory, and is retried with more.", exc_info=error)
        else:
            _log.error("The job has failed.", exc_info=error)
        with suppress(Exception):
            setattr(error, _JOB, dumps_for_launcher(job))
        raise error
    try:
        return dumps_for_launcher(job)
    except Exception as error:
        console.warn(f"The job's result is replaced by None, since it cannot be pickled: {error}")
        job.return_value = None
        return dumps_for_launcher(job)


def _will_be_retried(error: BaseException) -> bool:
    grant = PROCESS.state.grant
    return grant is not None and grant.could_have_more and ending_of(error, grant).out_of_memory


def _with_clean_exit_as_success(function: TaskFunction) -> TaskFunction:
    @functools.wraps(function)
    def run(config: DictConfig) -> Any:
        try:
            return function(config)
        except SystemExit as exit:
            if exit_code_of(exit) != 0:
                raise
            return None

    return run


def _result(future: Future[bytes], config: DictConfig) -> JobReturn:
    """Hydra raises only the first failure of a sweep, so each one is logged here."""
    if (error := future.exception()) is None:
        return cast(JobReturn, pickle.loads(future.result()))
    _log.error(f"Job #{config.hydra.job.num} has failed: {type(error).__name__}: {error}")
    if pickled := vars(error).pop(_JOB, None):
        job = cast(JobReturn, pickle.loads(pickled))
        job._return_value.__cause__ = error.__cause__
        return job
    own_part = copy.deepcopy(config)  # It has crashed, or has never started.
    with read_write(own_part), open_dict(own_part):
        del own_part["hydra"]
    job = JobReturn(list(config.hydra.overrides.task), own_part, config, status=JobStatus.FAILED)
    job.task_name, job.return_value = config.hydra.job.name, error
    return job
