"""Lets a job be parked where Linux has ``ptrace_scope=1``, as Ubuntu does. Python 3.7 and later.

There, only a process's ancestors may trace it, unless it says otherwise. A parked job has to be
taken up again even after its launcher has died, so it allows every process of its own user.
"""

import os
import sys

_SET_PTRACER, _ANY = 0x59616D61, -1


def allow(whom: int = _ANY) -> bool:
    """False where the kernel has no such rule. It lasts through `exec`, but not through a fork."""
    if sys.platform != "linux":
        return False
    try:
        import ctypes
    except ImportError:
        return False
    return bool(ctypes.CDLL(None).prctl(_SET_PTRACER, ctypes.c_long(whom), 0, 0, 0) == 0)


def allow_here_and_in_forks() -> None:
    if allow() and sys.platform == "linux":
        os.register_at_fork(after_in_child=allow)
