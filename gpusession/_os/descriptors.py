"""Descriptors that a forked child does not keep, and that Ctrl-C cannot make us lose."""

import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Container
from typing import Any, TypeVar

if sys.platform == "win32":
    from .windows import locks
else:
    from .posix import locks

T = TypeVar("T")

#: For short steps that a fork must not cut in two. It is held across every fork.
LOCK = threading.RLock()
#: Each open descriptor, with the thread that opened it and a number that grows.
_open: dict["Descriptor", tuple[int, int]] = {}
mark = itertools.count().__next__


class Descriptor:
    """An open file that every forked child closes at once. Its copy would keep a parent's lock.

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
        _close_all(self._fds)
        _open.pop(self, None)


class Visitor(Descriptor):
    """Opens one file after another, each for a moment, as safely as a `Descriptor` does.

    A scan of the ledger opens two files for each entry. A new `Descriptor` for each of them would
    double its cost.
    """

    def __init__(self, opener: Callable[[str], int]) -> None:
        self._opener = opener
        self._locked = False
        self._fds = []
        with LOCK:
            _open[self] = threading.get_ident(), mark()

    def visit(self, name: str, action: Callable[..., T], *args: object) -> T:
        """Open the file, call ``action(fd, *args)``, which must not block, and close the file."""
        with LOCK:
            try:
                self._fds.extend(map(self._opener, [name]))
                return action(self._fds[-1], *args)
            finally:
                _close_all(self._fds)


def _close_all(fds: list[int]) -> None:
    while fds:
        try:  # noqa: SIM105 (`suppress` would cost more than the closing itself.)
            next(map(os.close, iter(fds.pop, None)))
        except (OSError, IndexError):
            pass


def close_since(start: int, keep: Container[int]) -> None:
    """Close what this thread has opened since a `mark`, but for the descriptors to *keep*."""
    for descriptor, (thread, number) in _open.copy().items():
        if thread == threading.get_ident() and number > start and descriptor.fd not in keep:
            descriptor.close()


def drop_inherited() -> None:
    for descriptor in list(_open):
        descriptor.drop()  # Unlocking would release the parent's lock as well.
