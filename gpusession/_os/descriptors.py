"""Descriptors that a forked child does not keep, and that Ctrl-C cannot make us lose."""

import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

if sys.platform == "win32":
    from .windows import locks
else:
    from .posix import locks

if TYPE_CHECKING:
    from typing_extensions import Self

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

    def __enter__(self) -> "Self":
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
        with suppress(OSError, IndexError):
            next(map(os.close, iter(self._fds.pop, None)))
        _open.pop(self, None)


class Visitor(Descriptor):
    """Opens many files one after another, each as safely as a `Descriptor` does.

    A scan of the ledger opens two files for each entry, and a new `Descriptor` for each of them
    would double its cost.
    """

    def __init__(self) -> None:
        self._locked = False
        self._fds = []
        with LOCK:
            _open[self] = threading.get_ident(), mark()

    def visit_each(
        self, opener: Callable[[str], int], names: Sequence[str], action: Callable[[int], T]
    ) -> list[T | OSError]:
        """Open each file, call *action* with its descriptor, which must not block, and close it.

        Returns the result or the error for each file.
        """
        fds = self._fds
        opening = map(fds.append, map(opener, names))
        closing = map(os.close, iter(fds.pop, None))
        results: list[T | OSError] = []
        with LOCK:
            for _ in names:
                try:
                    next(opening)
                    results.append(action(fds[0]))
                except OSError as error:
                    if error.errno is None:  # It comes from an alarm of the caller's.
                        raise
                    results.append(error)
                if fds:
                    next(closing)
        return results


def close_since(start: int, keep: Container[int]) -> None:
    """Close what this thread has opened since a `mark`, but for the descriptors to *keep*."""
    for descriptor, (thread, number) in _open.copy().items():
        if thread == threading.get_ident() and number > start and descriptor.fd not in keep:
            descriptor.close()


def drop_inherited() -> None:
    for descriptor in list(_open):
        descriptor.drop()  # Unlocking would release the parent's lock as well.
