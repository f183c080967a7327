"""What keeps a job from being parked, as far as that can be known beforehand."""

import os
import platform
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .._caps.adapter import SHARING_MARK
from .._core.model import Card, Lease
from .._core.sizes import GiB, show
from .._gpu.machine import Machine
from .._os import processes, ram
from .._os.native import system
from .tracer import CannotPark

#: The first driver that has the calls, by processor.
_LEAST_DRIVER = {"x86_64": 570, "aarch64": 595}
#: Before this driver a restore can fail in a process that may open only some of the host's GPUs
#: (NVIDIA/cuda-checkpoint, issues 12, 18 and 24).
_LEAST_DRIVER_FOR_SOME_GPUS = 580
#: In a process's memory map: CUDA's shared events, NCCL and MPI; and the interpreter.
_SHARING_LIBRARIES = re.compile(rb"/cuda\.shm\.|/dev/shm/nccl|/libmpi|/libuct_cuda")
_PYTHON = re.compile(rb"/(lib)?python[^/\n]*$", re.MULTILINE)
UNATTRIBUTED = "NVML does not say which processes use the GPU, as in a container or on WSL"


def of_machine(machine: Machine, card: Card, *, traced: bool = True) -> str | None:
    """Returns why nothing can be parked on this card. A notebook is not *traced*."""
    if sys.platform != "linux":
        return "parking needs Linux"
    if traced and (scope := _ptrace_scope()) > 1 + (os.geteuid() == 0):
        return f"kernel.yama.ptrace_scope is {scope}, and parking needs 0 or 1"
    if machine.simulated:
        return None
    version, reading = machine.gpus.driver_version() or "unknown", machine.gpus.read(card)
    accessible = {gpu.index for gpu in machine.cards if not gpu.fault}
    if why := of_driver(version, platform.machine(), len(accessible)):
        return why
    if card.parent:
        return "the driver cannot park on a MIG slice"
    if reading and reading.unified:
        return "the GPU's memory is the host's own"
    if not system.on_host() or (reading and not reading.itemised):
        return UNATTRIBUTED
    return None


def of_driver(version: str, processor: str, accessible: int, root: Path = Path("/")) -> str | None:
    """Returns why this driver cannot park a process that may open so many of the host's GPUs."""
    major, least = version.partition(".")[0], _LEAST_DRIVER.get(processor)
    if least is None:
        return "the driver can park only on x86-64 and 64-bit ARM"
    if not major.isdigit() or int(major) < least:
        return f"parking needs driver {least} or later, and this is {version}"
    if int(major) >= _LEAST_DRIVER_FOR_SOME_GPUS:
        return None
    # A container or a cgroup hides GPUs from NVML, but not from the kernel's list of PCI devices.
    installed = len(list(root.glob("sys/bus/pci/drivers/nvidia/*:*:*.*")))
    if accessible < installed:
        return (
            f"only {accessible} of the host's {installed} GPUs can be opened here, for which "
            f"parking needs driver {_LEAST_DRIVER_FOR_SOME_GPUS} or later, and this is {version}"
        )
    return None


def of_lease(machine: Machine, lease: Lease, *, mps: bool, traced: bool = True) -> str | None:
    if len(lease.parts) > 1:
        return "it has several GPUs"
    if lease.parent:
        return "it is a part of another job's lease"
    if mps and not machine.simulated:
        return "it runs under MPS"
    [card] = (card for card in machine.cards if card.uuid in lease.parts)
    return of_machine(machine, card, traced=traced)


def check_processes(pids: Sequence[int]) -> None:
    """Raises if these processes, which use the GPU, cannot be parked."""
    _check_none_is_stopped(pids)
    check_sharing(pids)


def check_pause(pids: Sequence[int]) -> None:
    """Raises if these processes, which use the GPU, cannot be locked together."""
    _check_none_is_stopped(pids)
    if len(pids) > 1:  # Where they share memory, the lock of one hangs on that of another.
        check_sharing(pids)


def check_sharing(pids: Sequence[int]) -> None:
    """Raises if these processes may share GPU memory.

    The driver parks a process that has opened another's GPU memory, but cannot restore it. Nothing
    shows that from outside. So PyTorch and CuPy are made to leave a mark when they share, and where
    a job has several processes on the GPU, a sign that they might is enough.
    """
    for pid in pids:
        maps = processes.read(pid, "maps")
        if SHARING_MARK.encode() in maps:
            raise CannotPark("it has been seen to share GPU memory between processes", lasting=True)
        if len(pids) > 1 and (_SHARING_LIBRARIES.search(maps) or not _PYTHON.search(maps)):
            raise CannotPark("its processes might share GPU memory with each other", lasting=True)


def check_ram(pid: int, moving: int, moved_by_others: int) -> None:
    """Raises unless a twentieth of the RAM would be left. With none, the kernel kills a job."""
    try:
        for found in ram.limits(pid):
            spare = max(0, found.available - moved_by_others - max(GiB, found.total // 20))
            if moving > spare:
                raise CannotPark(
                    f"it needs {show(moving)} of RAM, and {found.whose} can spare {show(spare)}"
                )
    except (OSError, KeyError, ValueError) as error:
        raise CannotPark(f"the free RAM cannot be read ({error})") from error


def _check_none_is_stopped(pids: Sequence[int]) -> None:
    for pid in pids:
        if processes.stat(pid).stopped:
            raise CannotPark(f"its process {pid} is stopped")


def _ptrace_scope() -> int:
    with suppress(OSError, ValueError), open("/proc/sys/kernel/yama/ptrace_scope") as file:
        return int(file.read())
    return 0
