"""Whether CUDA starts at all. NVML can work while it does not, and it needs no framework."""

import os
import sys

from .._caps import driver
from .._explain import explain
from .report import Report

_UVM = "/dev/nvidia-uvm"
_REBOOT = "Look for NVRM and Xid lines in `dmesg`. The machine may need a reboot."


def examine(report: Report, timeout: float) -> bool:
    outcome = driver.start_in_a_child(timeout).split()[0]
    if outcome == "0":
        report.facts.append("CUDA starts")
    else:
        report.add(*_finding(outcome, timeout), error=True)
    return outcome == "0"


def _finding(outcome: str, timeout: float) -> tuple[str, str, str]:
    if outcome == "missing":
        return (
            "driver_mismatch",
            f"NVML works, but CUDA's driver library {driver.LIBRARY} cannot be loaded.",
            "Install the whole driver. A container needs `compute` in NVIDIA_DRIVER_CAPABILITIES.",
        )
    if outcome == "hung":
        return "machine_fault", f"CUDA did not start within {timeout:g} s.", _REBOOT
    if outcome == "crashed":
        return "machine_fault", "A process that only starts CUDA has crashed.", _REBOOT
    evidence = f"NVML works, but cuInit returned {outcome}"
    if outcome == "999" and sys.platform == "linux" and not os.path.exists(_UVM):
        fix = "Run `nvidia-modprobe -u -c 0` on the host, and start any container again."
        return "machine_fault", f"{evidence}, and there is no {_UVM}.", fix
    # This child is not forked and uses no memory, so these are the only causes that it can have.
    possible = "driver_mismatch", "library_mismatch", "machine_fault", "visibility"
    for cause in explain(evidence):
        if cause.cause in possible:
            return cause.cause, f"{evidence}.", cause.fix
    return "machine_fault", f"{evidence}.", _REBOOT
