"""Locks, stamps and times of an open file."""

import fcntl
import os
import sys

assert sys.platform != "win32"


def try_lock(fd: int) -> bool:
    import filelock  # The first claim imports it while it waits for the driver to start.

    return filelock.lock_descriptor(fd, blocking=False)


def unlock(fd: int) -> None:
    import filelock

    filelock.unlock_descriptor(fd)


def try_shared_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def read_start(fd: int, size: int) -> bytes:
    return os.pread(fd, size, 0)


def write_start(fd: int, data: bytes) -> None:
    os.pwrite(fd, data, 0)


def touch(fd: int) -> None:
    os.utime(fd)
