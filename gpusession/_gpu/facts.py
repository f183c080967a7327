"""Which of NVML's answers can be believed. No other module looks inside one.

Any field may be missing, of the wrong type or impossible, and is then None. Where two answers that
are both possible disagree, the one that leaves less memory free counts.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .._core.model import Mode, Process
from .._core.sizes import GiB, MiB
from .._core.text import inert

_MODES: dict[int | None, Mode] = {1: "exclusive", 2: "prohibited", 3: "exclusive"}
_LEAST_MEMORY, _MOST_MEMORY = 64 * MiB, 16 * 1024 * GiB
_LAST_PID = 2**31 - 1
#: The first memory query counts the driver's reserve as used, without saying how much it is.
_LARGEST_RESERVE = 640 * MiB
#: Desktop programs that encode video are listed as computing too. They hold less than a job would.
_LARGEST_DESKTOP_PROGRAM = 384 * MiB


class Memory(NamedTuple):
    total: int
    reserved: int
    used: int


def number(value: object, least: int, most: int) -> int | None:
    return value if type(value) is int and least <= value <= most else None


def flag(value: object) -> bool | None:
    return None if number(value, 0, 1) is None else bool(value)


def first(pair: object) -> object:
    return pair[0] if isinstance(pair, list | tuple) and pair else None


def name(value: object) -> str | None:
    return inert(value).strip() or None if isinstance(value, str) else None


def uuid(value: object) -> str | None:
    """Check a UUID. A Jetson's has no prefix, and an old driver's for a slice has slashes."""
    return _matching(r"[\w-]{32,64}(/\d+/\d+)?", value)


def driver_version(value: object) -> str | None:
    return _matching(r"\d{2,4}(\.\d{1,4}){0,3}", value)


def cuda_version(value: object) -> tuple[int, int] | None:
    version = number(value, 1000, 99_990)
    return (version // 1000, version % 1000 // 10) if version else None


def capability(pair: object) -> tuple[int, int] | None:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        return None
    major, minor = number(pair[0], 1, 99), number(pair[1], 0, 9)
    return None if major is None or minor is None else (major, minor)


def mode(value: object) -> Mode:
    """Name a compute mode. Windows gives no answer, which counts as shared."""
    return _MODES.get(number(value, 0, 3), "shared")


def bus(pci: object) -> str | None:
    domain = _field(pci, "domain", 0, 2**32 - 2)
    line, device = _field(pci, "bus", 0, 255), _field(pci, "device", 0, 31)
    if domain is None or line is None or device is None:
        return None
    return f"{domain:08x}:{line:02x}:{device:02x}"


def total(info: object) -> int | None:
    return _field(info, "total", _LEAST_MEMORY, _MOST_MEMORY)


def memory(info: object, *, has_reserve: bool, listed: int) -> Memory | None:
    """Check a card's memory figures. Its use is at least *listed*, the sum of its process list."""
    if (size := total(info)) is None:
        return None
    reserved = _field(info, "reserved", 0, size // 2) if has_reserve else 0
    used, free = _field(info, "used", 0, size), _field(info, "free", 0, size)
    if reserved is None or (used is None and free is None):
        return None
    used = max(used or 0, 0 if free is None else size - reserved - free)
    if not has_reserve:
        reserved = max(0, min(used - listed, _LARGEST_RESERVE))
        used -= reserved
    return Memory(size, reserved, min(max(used, listed), size - reserved))


def system_memory(size: int, available: int) -> Memory:
    """Describe the memory of a GPU that shares the host's.

    Some is reserved, since a full GPU would freeze the host.
    """
    reserved = min(max(GiB, size // 10), 8 * GiB, size // 2)
    return Memory(size, reserved, min(size - available, size - reserved))


def entries(listing: object, most: int | None) -> list[Process] | None:
    """Check a process list. One bad entry spoils it: early 535 drivers shift all but the first."""
    if not isinstance(listing, list):
        return None
    found = []
    for entry in listing:
        pid, size = _field(entry, "pid", 1, _LAST_PID), getattr(entry, "usedGpuMemory", None)
        if pid is None:
            return None
        found.append(Process(pid, number(size, 0, most or _MOST_MEMORY)))
    if sum(process.memory or 0 for process in found) > (most or _MOST_MEMORY):
        return [process._replace(memory=None) for process in found]
    return found


def processes(computing: Sequence[Process], drawing: Sequence[Process]) -> tuple[Process, ...]:
    """Merge NVML's two process lists, and mark the processes that belong to the desktop."""
    draws, computes = {p.pid for p in drawing}, {p.pid for p in computing}
    found = [p._replace(kind="display") for p in drawing if p.pid not in computes]
    for process in computing:
        desktop = process.pid in draws and (process.memory or 0) <= _LARGEST_DESKTOP_PROGRAM
        found.append(process._replace(kind="display") if desktop else process)
    return tuple(found)


def working(samples: object) -> dict[int, float] | None:
    """Tell from samples of utilisation for what share of the time each PID was at work."""
    if not isinstance(samples, list):
        return None
    percents: dict[int, list[int]] = {}
    for sample in samples:
        if (pid := _field(sample, "pid", 0, _LAST_PID)) is None:
            return None
        # A load that cannot be believed counts as work, so that nothing is parked because of it.
        loads = (_field(sample, f"{unit}Util", 0, 100) for unit in ("sm", "mem", "enc", "dec"))
        percents.setdefault(pid, []).append(max(100 if load is None else load for load in loads))
    return {pid: sum(found) / len(found) / 100 for pid, found in percents.items()}


def _field(record: object, field: str, least: int, most: int) -> int | None:
    return number(getattr(record, field, None), least, most)


def _matching(pattern: str, value: object) -> str | None:
    return value if isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII) else None
