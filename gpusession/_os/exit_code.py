"""Has the C library write down this process's exit code, which Python's handlers cannot see."""

import ctypes
import os
import sys


def can_be_written() -> bool:
    """Only glibc tells a handler the code, and a child of `multiprocessing` runs no handlers."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        return False
    return sys.platform == "linux" and hasattr(ctypes.CDLL(None), "on_exit")


def write_at_exit(fd: int) -> None:
    """Has the code written to *fd* as one byte. A lock on that file is held until then.

    Python is gone by that time, so the handler must be a C function. `fputc` happens to take the
    very arguments that a handler gets: the code, and a pointer of our choice.
    """
    libc = ctypes.CDLL(None)
    libc.fdopen.restype = ctypes.c_void_p
    if stream := libc.fdopen(os.dup(fd), b"w"):
        libc.on_exit(libc.fputc, ctypes.c_void_p(stream))
