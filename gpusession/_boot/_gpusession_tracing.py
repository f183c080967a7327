"""Lets a job be parked where Linux has ``ptrace_scope=1``, as Ubuntu does. Python 3.7 and later.

There, only a process's ancestors may trace it, unless it says otherwise. A parked job has to be
taken up again even after its launcher has died, so it allows every process of its own user.
"""

import os
import sys

_PR_SET_PTRACER = 0x59616D61
_PR_SET_PTRACER_ANY = -1


def allow(pid: int = _PR_SET_PTRACER_ANY) -> bool:
    """Let the process *pid* trace this one, or by default any process of the same user.

    Return False where the kernel has no such rule. The permission lasts through `exec`, but not
    through a fork.
    """
    if sys.platform != "linux":
        return False
    try:
        import ctypes
    except ImportError:
        return False
    return bool(ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_long(pid), 0, 0, 0) == 0)


def allow_here_and_in_forks() -> None:
    if allow() and sys.platform == "linux":
        os.register_at_fork(after_in_child=allow)
