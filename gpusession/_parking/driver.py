"""The driver's calls that move a process's GPU memory to the host's, and back."""

import ctypes
import functools

from .._caps.driver import LIBRARY

RUNNING, LOCKED, CHECKPOINTED = 0, 1, 2
NOT_SUPPORTED = 801


class CheckpointError(Exception):
    def __init__(self, call: str, code: int) -> None:
        super().__init__(f"cuCheckpointProcess{call} failed with CUDA error {code}")
        self.code = code


def state(pid: int) -> int:
    _call("GetState", pid, found := ctypes.c_int())
    return found.value


def restore_thread(pid: int) -> int:
    """The thread that does the driver's work in that process. It must be left to run."""
    _call("GetRestoreThreadId", pid, found := ctypes.c_int())
    return found.value


def act(step: str, pid: int, milliseconds: int = 0) -> None:
    """*step* is Lock, Checkpoint, Restore or Unlock. Only the first has a time-out."""
    _call(step, pid, (ctypes.c_uint32 * 16)(milliseconds))


def keep_gpus_ready() -> None:
    """A restore needs this, unless the GPU is in persistence mode. It makes no context."""
    _library().cuInit(0)


def _call(name: str, pid: int, argument: "ctypes.c_int | ctypes.Array[ctypes.c_uint32]") -> None:
    function = getattr(_library(), f"cuCheckpointProcess{name}", None)
    if code := function(pid, ctypes.byref(argument)) if function else NOT_SUPPORTED:
        raise CheckpointError(name, code)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(LIBRARY)
