"""Registers ``hydra/launcher=gpusession``.

Hydra imports this package for every program, so it imports gpusession only when it is used.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclass
class GpuSessionLauncherConf:
    """The arguments of `gpusession.Executor`, which checks them."""

    _target_: str = f"{__name__}.GpuSessionLauncher"
    mem: Any = None
    count: Any = 1
    max_workers: Any = None
    growth: bool = True
    timeout: Any = None
    devices: Any = None
    backend: Any = None
    label: str | None = None
    policy: str = "spread"
    mps: bool = False
    model: Any = None
    priority: str = "normal"
    max_time: Any = None
    progress: bool = False
    preload: Any = None


class GpuSessionLauncher(Launcher):
    def __init__(self, **options: Any) -> None:
        """Ignore *options*, which are read from each job's own config instead."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        from gpusession.integrations.hydra import Sweep

        self._sweep = Sweep(hydra_context, task_function, config)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        return self._sweep.launch(job_overrides, initial_job_idx)


ConfigStore.instance().store(
    group="hydra/launcher", name="gpusession", node=GpuSessionLauncherConf, provider="gpusession"
)
