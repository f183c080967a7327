"""Locks, stamps and times of an open file."""

import ctypes
import msvcrt
import os
import sys
import time

from . import api

assert sys.platform == "win32"

#: A locked byte cannot be read, so the lock lies far past any content. At the start of the file,
#: waiters read who is keeping them.
_LOCKED_BYTE = 2**30
_AT_ONCE, _EXCLUSIVE = 1, 2
_LOCK_VIOLATION, _NOT_LOCKED = 33, 158
_TICKS_BEFORE_1970 = 116_444_736_000_000_000  # Of 100 ns, from 1601.


def try_lock(fd: int) -> bool:
    return _lock(fd, _AT_ONCE | _EXCLUSIVE)


def unlock(fd: int) -> None:
    try:
        api.unlock_file(msvcrt.get_osfhandle(fd), 0, 1, 0, _place())
    except OSError as error:
        if error.winerror not in (_NOT_LOCKED, _LOCK_VIOLATION):
            raise


def try_shared_lock(fd: int) -> bool:
    """Test for a shared lock, and give it up at once.

    Windows may take its time over the locks of a closed file.
    """
    if not _lock(fd, _AT_ONCE):
        return False
    unlock(fd)
    return True


def read_start(fd: int, size: int) -> bytes:
    os.lseek(fd, 0, os.SEEK_SET)
    return os.read(fd, size)


def write_start(fd: int, data: bytes) -> None:
    os.lseek(fd, 0, os.SEEK_SET)
    os.write(fd, data)


def touch(fd: int, when: int | None = None) -> None:
    ticks = ctypes.c_uint64((time.time_ns() if when is None else when) // 100 + _TICKS_BEFORE_1970)
    api.set_file_time(msvcrt.get_osfhandle(fd), None, None, ctypes.byref(ticks))


def _lock(fd: int, flags: int) -> bool:
    try:
        api.lock_file(msvcrt.get_osfhandle(fd), flags, 0, 1, 0, _place())
    except OSError as error:
        if error.winerror != _LOCK_VIOLATION:
            raise
        return False
    return True


def _place() -> object:
    return ctypes.byref(api.Overlapped(offset=_LOCKED_BYTE))
