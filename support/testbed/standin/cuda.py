"""The least CUDA client: enough for a child process to hold memory, on any driver."""

import ctypes

_library = None


class CudaError(Exception):
    """A driver call failed; `code` is its CUresult."""

    def __init__(self, call, code):
        super().__init__(call, code)
        self.call = call
        self.code = code

    def __str__(self):
        return f"{self.call} failed with CUDA error {self.code}"


def init():
    """Start CUDA, which fixes the visible GPUs for the life of the process."""
    _call("cuInit", 0)


def visible():
    """Start CUDA and list its devices' UUIDs, in hex with no prefix or dashes."""
    init()
    count = ctypes.c_int()
    _call("cuDeviceGetCount", ctypes.byref(count))
    uuids = []
    for ordinal in range(count.value):
        uuid = ctypes.create_string_buffer(16)
        _call("cuDeviceGetUuid_v2", uuid, _device(ordinal))
        uuids.append(uuid.raw.hex())
    return uuids


def context(ordinal=0):
    """Start CUDA and make a device's primary context current in this thread."""
    init()
    handle = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(handle), _device(ordinal))
    _call("cuCtxSetCurrent", handle)


def alloc(nbytes):
    """Allocate in the current context and return the device pointer."""
    pointer = ctypes.c_uint64()
    _call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(nbytes))
    return pointer.value


def managed(nbytes):
    """Allocate memory that the driver cannot park."""
    _call("cuMemAllocManaged", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(nbytes), 1)


def synchronize():
    _call("cuCtxSynchronize")


def free(pointer):
    """Give back what `alloc` returned."""
    _call("cuMemFree_v2", ctypes.c_uint64(pointer))


def work(pointer, load=50):
    """Write to the first MiB of what `alloc` returned. The stand-in takes that for this *load*."""
    _call("cuMemsetD8_v2", ctypes.c_uint64(pointer), load, ctypes.c_size_t(2**20))
    _call("cuCtxSynchronize")


def take_reader():
    """The last PID to ask NVML about us, or 0 if none has since the last call. Stand-in only."""
    pid = ctypes.c_int()
    _call("cuStandinTakeReader", ctypes.byref(pid))
    return pid.value


def _device(ordinal):
    device = ctypes.c_int()
    _call("cuDeviceGet", ctypes.byref(device), ordinal)
    return device


def _call(name, *arguments):
    global _library
    # Loaded late, so that importing this module leaves a process as it was.
    if _library is None:
        _library = ctypes.CDLL("libcuda.so.1")
    if code := getattr(_library, name)(*arguments):
        raise CudaError(name, code)
