"""Asks NVML how much GPU memory this process holds, inside and outside its frameworks' pools.

It calls the library itself, since a child in another environment may have no ``pynvml``.
"""

from __future__ import annotations

import ctypes
import functools
import os

#: The inode of Linux's first PID namespace. NVML's PIDs mean nothing in any other.
_HOST_NAMESPACE = 0xEFFFFFFC
_MOST_PROCESSES = 1024


class _Process(ctypes.Structure):
    """NVML's ``nvmlProcessInfo_t``."""

    _fields_ = (
        ("pid", ctypes.c_uint),
        ("used", ctypes.c_ulonglong),
        ("gpu_instance", ctypes.c_uint),
        ("compute_instance", ctypes.c_uint),
    )


def held(uuid: str, total: int) -> int | None:
    """Return the bytes that this process holds on a GPU of *total* bytes, or None if unknown."""
    nvml = _start_nvml()
    handle = ctypes.c_void_p()
    if nvml is None or nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(handle)) != 0:
        return None
    # Early 535 drivers write longer entries, so the buffer is larger than NVML is told.
    processes = (_Process * (2 * _MOST_PROCESSES))()
    count = ctypes.c_uint(_MOST_PROCESSES)
    if nvml.nvmlDeviceGetComputeRunningProcesses_v2(handle, ctypes.byref(count), processes) != 0:
        return None
    for process in processes[: count.value]:
        # A size that NVML does not know has all its bits set.
        if process.pid == os.getpid() and process.used <= total:
            return int(process.used)
    return None


@functools.lru_cache(maxsize=None)
def _start_nvml() -> ctypes.CDLL | None:
    """Return the library, or None where it cannot tell this process from others."""
    try:
        if os.stat("/proc/self/ns/pid").st_ino != _HOST_NAMESPACE:
            return None
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if not hasattr(nvml, "nvmlDeviceGetComputeRunningProcesses_v2") or nvml.nvmlInit_v2() != 0:
        return None
    return nvml
