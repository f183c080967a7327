"""``gpusession doctor``: the machine, an environment, and a real matrix product in it."""

from . import cuda_start, packages, server, trial
from .report import Report


def examine(python: str, timeout: float) -> Report:
    report = Report()
    machine = server.examine(report)
    # *timeout* is for each framework. A short one must not make CUDA or Python look broken.
    patience = max(timeout, 30)
    starts = machine and not machine.simulated and cuda_start.examine(report, patience)
    for build in packages.examine(report, python, machine, patience):
        if starts:
            trial.run(report, python, build, timeout)
    return report
