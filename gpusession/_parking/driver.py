"""The driver's calls that move a process's GPU memory to the host's, and back."""

import ctypes
import functools
from collections.abc import Iterable
from contextlib import suppress

from .._caps.driver import LIBRARY
from .._os import processes

RUNNING, LOCKED, CHECKPOINTED = 0, 1, 2
NOT_SUPPORTED = 801


class CheckpointError(Exception):
    def __init__(self, call: str, code: int) -> None:
        super().__init__(f"cuCheckpointProcess{call} failed with CUDA error {code}")
        self.code = code


def state(pid: int) -> int:
    """Return whether a process is `RUNNING`, `LOCKED` or `CHECKPOINTED`."""
    found = ctypes.c_int()
    _call("GetState", pid, found)
    return found.value


def restore_thread(pid: int) -> int:
    """Return the thread that does the driver's work in that process. It must be left to run."""
    found = ctypes.c_int()
    _call("GetRestoreThreadId", pid, found)
    return found.value


def act(step: str, pid: int, milliseconds: int = 0) -> None:
    """Take one *step*: Lock, Checkpoint, Restore or Unlock. Only the first has a time-out."""
    _call(step, pid, (ctypes.c_uint32 * 16)(milliseconds))


def unlock_all(pids: Iterable[int]) -> None:
    """Unlocks those of these processes that are locked."""
    for pid in pids:
        # A stopped process would never answer.
        with suppress(CheckpointError, OSError):
            if not processes.stat(pid).stopped and state(pid) == LOCKED:
                act("Unlock", pid)


def keep_gpus_ready() -> None:
    """Initialise the driver, with no context. A restore needs that outside persistence mode."""
    _library().cuInit(0)


def _call(name: str, pid: int, argument: "ctypes.c_int | ctypes.Array[ctypes.c_uint32]") -> None:
    function = getattr(_library(), f"cuCheckpointProcess{name}", None)
    if function is None:
        raise CheckpointError(name, NOT_SUPPORTED)
    if code := function(pid, ctypes.byref(argument)):
        raise CheckpointError(name, code)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(LIBRARY)
