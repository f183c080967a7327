"""Kernel locks on descriptors that a forked child does not keep."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from .native import locks

_open: set[Descriptor] = set()
#: Held across a fork, so that no descriptor is copied between its opening and its listing.
_listing = threading.RLock()


class Descriptor:
    """A child's copy would keep a dead parent's lock, so every child closes its copy at once."""

    def __init__(self, opener: Callable[[], int]) -> None:
        self._locked = False
        with _listing:
            self.fd = opener()
            _open.add(self)

    def try_lock(self) -> bool:
        self._locked = True  # First, in case Ctrl-C comes between the lock and our note of it.
        return locks.try_lock(self.fd)

    def unlock(self) -> None:
        if self._locked and self.fd >= 0:
            locks.unlock(self.fd)
            self._locked = False

    def close(self) -> None:
        with _listing:
            if self.fd >= 0:
                # A command that was handed a copy may have left it with a background process.
                try:
                    self.unlock()
                finally:
                    self._drop()

    def _drop(self) -> None:
        fd, self.fd = self.fd, -1
        _open.discard(self)
        with suppress(OSError):
            os.close(fd)


def is_held(fd: int) -> bool:
    """Whether someone has locked this file. Close *fd* soon if not.

    The test is a shared lock, so that two testers do not mistake each other for the holder.
    """
    return not locks.try_shared_lock(fd)


def before_fork() -> None:
    _listing.acquire()


def after_fork(*, in_child: bool) -> None:
    for descriptor in list(_open) if in_child else ():
        descriptor._drop()  # Unlocking would release the parent's lock as well.
    _listing.release()
