"""What the CUDA driver has done in this process, found out without starting it.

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

_library: ctypes.CDLL | None = None
#: While this process is parked, the GPUs that CUDA sees. A call to the driver could then crash it.
parked: list[str] | None = None


def started() -> bool:
    return bool(parked) or _device_count() is not None


def start() -> None:
    """Only on behalf of a framework that is starting CUDA, and will report any failure."""
    import ctypes
    from contextlib import suppress

    with suppress(OSError):
        ctypes.CDLL(LIBRARY).cuInit(0)


def visible() -> list[str]:
    """The GPUs that CUDA sees, as bare hexadecimal UUIDs. Empty until it has started."""
    import ctypes

    if parked:
        return parked
    cuda, found = _loaded(), []
    for ordinal in range(_device_count() or 0):
        assert cuda is not None
        uuid = ctypes.create_string_buffer(16)
        # Only the second version tells MIG slices apart.
        (getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid)(uuid, ordinal)
        found.append(uuid.raw.hex())
    return found


def bare(uuid: str) -> str:
    """One of NVML's UUIDs in the form that `visible` gives."""
    has_prefix = uuid.startswith(("GPU-", "MIG-"))  # A Jetson's has none.
    return uuid[4 * has_prefix :].replace("-", "").lower()


def total_memory(ordinal: int) -> int:
    """Zero if CUDA has not started, or has no such device."""
    import ctypes

    cuda, total = _loaded(), ctypes.c_size_t()
    return (
        total.value if cuda and cuda.cuDeviceTotalMem_v2(ctypes.byref(total), ordinal) == 0 else 0
    )


def has_context(ordinal: int) -> bool:
    import ctypes

    cuda, flags, active = _loaded(), ctypes.c_uint(), ctypes.c_int()
    if cuda is None:
        return False
    failed = cuda.cuDevicePrimaryCtxGetState(ordinal, ctypes.byref(flags), ctypes.byref(active))
    return not failed and bool(active.value)


def under_mps() -> bool | None:
    """None if CUDA has not started, or is too old to say."""
    import ctypes

    cuda, value, mps_enabled = _loaded(), ctypes.c_int(), 133
    if cuda is None or cuda.cuDeviceGetAttribute(ctypes.byref(value), mps_enabled, 0):
        return None
    return bool(value.value)


def mps_pipes() -> str:
    return os.environ.get(MPS_PIPES) or "/tmp/nvidia-mps"


def finds_mps() -> bool:
    """Whether CUDA may find an MPS daemon. One numbers the GPUs in its own way."""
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
    """`visible` and `under_mps` in a throw-away process that starts CUDA. None if that fails."""
    no_device, bad_list = "100", "101"
    code, *rest = start_in_a_child(timeout).split()
    if code not in ("0", no_device, bad_list):
        return None
    return rest[1:], {"True": True, "False": False}.get(rest[0])


def start_in_a_child(timeout: float) -> str:
    """The first word is the code that ``cuInit`` returns, or "missing", "hung" or "crashed"."""
    import subprocess

    try:
        command = [sys.executable, "-I", "-S", __file__]
        child = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=True)
    except subprocess.TimeoutExpired:
        return "hung"
    except (OSError, subprocess.SubprocessError):
        return "crashed"
    return child.stdout.strip() or "crashed"


def _loaded() -> ctypes.CDLL | None:
    global _library
    if _library is None:
        _library = _find_loaded()
    return None if parked else _library


def _find_loaded() -> ctypes.CDLL | None:
    """It never loads the library. This file also runs alone, so it serves every platform itself."""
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

    cuda, count = _loaded(), ctypes.c_int()
    return count.value if cuda and cuda.cuDeviceGetCount(ctypes.byref(count)) == 0 else None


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
