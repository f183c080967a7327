"""The state file that every process of one machine maps. `src/state.h` is the other side."""

import ctypes
import fcntl
import mmap
import os
import struct
import time
import weakref

VARIABLE = "STANDIN_STATE"
MAX_DEVICES = 128
MAX_CONTEXTS = 2**18
_ACTIVE = 2
_LOCKED = 1
_FLOCK = struct.Struct("hhqqi4x")


def _numbers(names):
    return [(name, ctypes.c_int64) for name in names.split()]


class Device(ctypes.Structure):
    _fields_ = (
        *_numbers("memory reserved major minor mode display speed lost unified"),
        *_numbers("parent slices nvlink pcie_switch peak file_cache borrowed jetson"),
        ("uuid", ctypes.c_char * 48),
        ("name", ctypes.c_char * 96),
    )


class Context(ctypes.Structure):
    _fields_ = (
        *_numbers("stage device pid held wanted seen_ns worked_us load reader"),
        *_numbers("parking parked_bytes managed server command result"),
    )


class Header(ctypes.Structure):
    _fields_ = (
        *_numbers("gpu_count device_count context_bytes pids process_list process_memory"),
        *_numbers("init_error cuda_version linger_ns refusals context_count"),
        *_numbers("checkpoint_us parks traps wide_entries cuda_error"),
        *_numbers("stall_command stall_moment stalled"),
        ("driver", ctypes.c_char * 80),
        ("unsupported", ctypes.c_char * 2048),
        ("devices", Device * MAX_DEVICES),
    )


class State:
    """Creates the file, and reads it without loading the libraries."""

    def __init__(self, path):
        size = ctypes.sizeof(Header) + MAX_CONTEXTS * ctypes.sizeof(Context)
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        weakref.finalize(self, os.close, self._fd)
        os.fchmod(self._fd, 0o666)
        os.ftruncate(self._fd, size)
        memory = mmap.mmap(self._fd, size)
        self.header = Header.from_buffer(memory)
        self._contexts = (Context * MAX_CONTEXTS).from_buffer(memory, ctypes.sizeof(Header))

    def is_locked(self, pid):
        contexts = self._contexts[: min(self.header.context_count, MAX_CONTEXTS)]
        return any(context.pid == pid and context.parking == _LOCKED for context in contexts)

    def holders(self, devices):
        """Yield (pid, bytes) for each context on `devices`; the pid is None while it lingers."""
        for index in range(min(self.header.context_count, MAX_CONTEXTS)):
            context = self._contexts[index]
            if context.stage != _ACTIVE or context.device not in devices:
                continue
            # The kernel names the owner of a lock as our own PID namespace knows it.
            probe = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, index, 1, 0)
            kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(self._fd, fcntl.F_OFD_GETLK, probe))
            if kind != fcntl.F_UNLCK:
                yield pid or context.pid, context.held
            elif time.monotonic_ns() < context.seen_ns + self.header.linger_ns:
                yield None, context.held
