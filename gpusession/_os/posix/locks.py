"""Locks, stamps and times of an open file."""

from __future__ import annotations

import fcntl
import os
import sys

from filelock import lock_descriptor, unlock_descriptor

assert sys.platform != "win32"


def try_lock(fd: int) -> bool:
    return lock_descriptor(fd, blocking=False)


def unlock(fd: int) -> None:
    unlock_descriptor(fd)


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
