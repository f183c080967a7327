"""``gpusession doctor``: the machine, an environment, and a real matrix product in it."""

from . import packages, server, trial
from .report import Report


def examine(python: str, timeout: float) -> Report:
    report = Report()
    machine = server.examine(report)
    for build in packages.examine(report, python, machine, timeout):
        if machine and not machine.simulated:
            trial.run(report, python, build, timeout)
    return report
