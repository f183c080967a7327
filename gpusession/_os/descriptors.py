"""Descriptors that a forked child does not keep, and that Ctrl-C cannot make us lose."""

import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Container
from typing import Any

if sys.platform == "win32":
    from .windows import locks
else:
    from .posix import locks

#: For short steps that a fork must not cut in two. It is held across every fork.
LOCK = threading.RLock()
#: Each open descriptor, with the thread that opened it and a number that grows.
_open: dict["Descriptor", tuple[int, int]] = {}
mark = itertools.count().__next__


class Descriptor:
    """A child's copy would keep a dead parent's lock, so every child closes its copy at once.

    Python handles a signal as soon as a call returns, before its result is stored. So the opening
    and the storing are one call into C here, and so are the forgetting and the closing.
    """

    def __init__(self, opener: Callable[..., int], *args: Any, **kwargs: Any) -> None:
        self._locked = False
        self._fds: list[int] = []
        with LOCK:
            _open[self] = threading.get_ident(), mark()
            try:
                self._fds.extend(itertools.starmap(functools.partial(opener, **kwargs), [args]))
            except OSError:
                self.drop()
                raise

    def __enter__(self) -> "Descriptor":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def fd(self) -> int:
        return self._fds[0] if self._fds else -1

    def try_lock(self) -> bool:
        self._locked = True  # First, in case Ctrl-C comes between the lock and our note of it.
        return locks.try_lock(self.fd)

    def is_held(self) -> bool:
        """Whether someone has locked this file. Close it soon if not.

        The test is a shared lock, so that two testers do not mistake each other for the holder.
        """
        return not locks.try_shared_lock(self.fd)

    def unlock(self) -> None:
        if self._locked and self._fds:
            locks.unlock(self.fd)
            self._locked = False

    def close(self) -> None:
        with LOCK:
            try:
                if self._locked:  # A command may have left its copy with a background process.
                    self.unlock()
            finally:
                self.drop()

    def drop(self) -> None:
        """Close it without unlocking, so that another process's copy keeps the lock."""
        try:  # noqa: SIM105 (`suppress` would double the cost of reading the ledger.)
            next(map(os.close, iter(self._fds.pop, None)))
        except (OSError, IndexError):
            pass
        _open.pop(self, None)


def close_since(start: int, keep: Container[int]) -> None:
    """Close what this thread has opened since a `mark`, but for the descriptors to *keep*."""
    for descriptor, (thread, number) in _open.copy().items():
        if thread == threading.get_ident() and number > start and descriptor.fd not in keep:
            descriptor.close()


def drop_inherited() -> None:
    for descriptor in list(_open):
        descriptor.drop()  # Unlocking would release the parent's lock as well.
