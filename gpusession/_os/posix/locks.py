"""Locks, stamps and times of an open file."""

import fcntl
import os
import sys

assert sys.platform != "win32"


def try_lock(fd: int) -> bool:
    """It is the lock that earlier releases take through `filelock`, which is slow to import."""
    return _try_flock(fd, fcntl.LOCK_EX)


def try_shared_lock(fd: int) -> bool:
    return _try_flock(fd, fcntl.LOCK_SH)


def unlock(fd: int) -> None:
    fcntl.flock(fd, fcntl.LOCK_UN)


def _try_flock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def read_start(fd: int, size: int) -> bytes:
    return os.pread(fd, size, 0)


def write_start(fd: int, data: bytes) -> None:
    os.pwrite(fd, data, 0)


def touch(fd: int) -> None:
    os.utime(fd)
