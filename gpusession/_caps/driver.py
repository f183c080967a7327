"""Finds out what the CUDA driver has done in this process, without starting it.

The frameworks cannot be asked: ``torch.cuda.is_available()`` starts CUDA and PyTorch still calls
itself uninitialised. A loaded library proves nothing either, since NVML loads it too.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ctypes

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
MPS_PIPES = "CUDA_MPS_PIPE_DIRECTORY"
MPS_LIMIT = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
_MPS_ENABLED = 133  # CU_DEVICE_ATTRIBUTE_MPS_ENABLED

_library: ctypes.CDLL | None = None
#: While this process is parked, the GPUs that CUDA sees. A call to the driver could then crash it.
parked: list[str] | None = None


def started() -> bool:
    """Return whether CUDA has started in this process."""
    return bool(parked) or _device_count() is not None


def start() -> None:
    """Start CUDA for a framework that is about to start it, and that will report any failure."""
    import ctypes
    from contextlib import suppress

    with suppress(OSError):
        ctypes.CDLL(LIBRARY).cuInit(0)


def visible() -> list[str]:
    """Return the GPUs that CUDA sees, as bare hexadecimal UUIDs, or none if it has not started."""
    import ctypes

    if parked:
        return parked
    cuda = _loaded()
    found = []
    for ordinal in range(_device_count() or 0):
        assert cuda is not None
        uuid = ctypes.create_string_buffer(16)
        # Only the second version tells MIG slices apart.
        get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
        get_uuid(uuid, ordinal)
        found.append(uuid.raw.hex())
    return found


def bare(uuid: str) -> str:
    """Convert one of NVML's UUIDs to the form that `visible` returns."""
    if uuid.startswith(("GPU-", "MIG-")):  # A Jetson's has no prefix.
        uuid = uuid[4:]
    return uuid.replace("-", "").lower()


def total_memory(ordinal: int) -> int:
    """Return a GPU's size as CUDA counts it, or zero if CUDA has not started or has no such GPU."""
    import ctypes

    cuda = _loaded()
    total = ctypes.c_size_t()
    if cuda is None or cuda.cuDeviceTotalMem_v2(ctypes.byref(total), ordinal) != 0:
        return 0
    return total.value


def has_context(ordinal: int) -> bool:
    """Return whether this process has a primary context on a GPU."""
    import ctypes

    cuda = _loaded()
    if cuda is None:
        return False
    flags, active = ctypes.c_uint(), ctypes.c_int()
    failed = cuda.cuDevicePrimaryCtxGetState(ordinal, ctypes.byref(flags), ctypes.byref(active))
    return not failed and bool(active.value)


def under_mps() -> bool | None:
    """Return whether CUDA runs under MPS, or None if it has not started or is too old to say."""
    import ctypes

    cuda = _loaded()
    value = ctypes.c_int()
    if cuda is None or cuda.cuDeviceGetAttribute(ctypes.byref(value), _MPS_ENABLED, 0) != 0:
        return None
    return bool(value.value)


def mps_pipes() -> str:
    return os.environ.get(MPS_PIPES) or "/tmp/nvidia-mps"


def finds_mps() -> bool:
    """Return whether CUDA may find an MPS daemon, which numbers the GPUs in its own way."""
    control = os.path.join(mps_pipes(), "control")
    if sys.platform == "win32" or not os.path.exists(control):
        return False
    import socket

    # A daemon that was killed leaves its socket behind. A live one refuses a datagram socket with
    # another error, and never learns that we have asked.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect(control)
        except OSError as error:
            return not isinstance(error, ConnectionRefusedError)
    return True


def ask_a_child(timeout: float = 60) -> tuple[list[str], bool | None] | None:
    """Return `visible` and `under_mps` from a child that starts CUDA, or None if that fails."""
    no_device, bad_list = "100", "101"
    code, *rest = start_in_a_child(timeout).split()
    if code not in ("0", no_device, bad_list):
        return None
    mps, *uuids = rest
    return uuids, {"True": True, "False": False}.get(mps)


def start_in_a_child(timeout: float) -> str:
    """Start CUDA in a child process, and return the line that it prints.

    The first word is the code that ``cuInit`` returned, or "missing", "hung" or "crashed".
    """
    import subprocess

    try:
        argv = [sys.executable, "-I", "-S", __file__]
        child = subprocess.run(argv, capture_output=True, text=True, timeout=timeout, check=True)
    except subprocess.TimeoutExpired:
        return "hung"
    except (OSError, subprocess.SubprocessError):
        return "crashed"
    return child.stdout.strip() or "crashed"


def _loaded() -> ctypes.CDLL | None:
    """Return the driver's library if it is loaded and may be called."""
    global _library
    if _library is None:
        _library = _find_loaded()
    return None if parked else _library


def _find_loaded() -> ctypes.CDLL | None:
    """Find the driver's library among those already loaded, without loading it.

    This file also runs alone as a script, so it cannot leave the platforms to ``_os``.
    """
    import ctypes

    if sys.platform == "win32":
        # This form takes a reference, so that the library cannot be unloaded under us.
        handle = ctypes.c_void_p()
        ctypes.WinDLL("kernel32").GetModuleHandleExW(0, LIBRARY, ctypes.byref(handle))
        return ctypes.CDLL(LIBRARY, handle=handle.value) if handle.value else None
    try:
        return ctypes.CDLL(LIBRARY, mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def _device_count() -> int | None:
    import ctypes

    cuda = _loaded()
    count = ctypes.c_int()
    if cuda is None or cuda.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return None
    return count.value


def _list_devices() -> None:
    import ctypes

    try:
        cuda = ctypes.CDLL(LIBRARY)
    except OSError:
        print("missing")
    else:
        print(cuda.cuInit(0), under_mps(), *visible())


if __name__ == "__main__":
    _list_devices()
