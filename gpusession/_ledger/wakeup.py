"""Sleeping until another process wakes this waiter, or an entry that it watches ends."""

import os
import select
import stat
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from .._os.descriptors import Descriptor
from .._os.files import Location
from .._os.native import Folder
from .scan import is_stale

_MOST_WATCHED = 256  # Leaves the caller most of the usual 1,024 descriptors.


class Wakeup:
    """One sleep of a waiter, whose FIFO is *own*, while it watches the entries in *files*."""

    def __init__(self, location: Location, own: int, files: Sequence[str]) -> None:
        self._own = own
        #: Whether another process has woken us, because it thinks that we can go.
        self.called = False
        self._watched: list[Descriptor] = []
        #: Whether something ended before we began to watch it.
        self._missed = False
        #: Whether every event will wake us. Other systems do not report a FIFO's hang-up.
        self.reliable = sys.platform == "linux" and _is_pipe(own) and len(files) <= _MOST_WATCHED
        try:
            with Folder(location) as folder:
                for file in files[:_MOST_WATCHED]:
                    self._watch(folder, file)
        except FileNotFoundError:
            self._missed = True
        except OSError:
            self.reliable = False

    def close(self) -> None:
        for file in self._watched:
            file.close()

    def wait(self, seconds: float) -> bool:
        """Sleep for at most so many seconds, and return whether something has happened."""
        if self._missed:
            return True
        if sys.platform != "linux" or not _is_pipe(self._own):
            time.sleep(seconds)
            return not all(file.is_held() for file in self._watched)
        poller = select.poll()
        poller.register(self._own, select.POLLIN)
        for file in self._watched:
            poller.register(file.fd, 0)  # Only the hang-up: what is written there is for its owner.
        if not poller.poll(seconds * 1000):
            return False
        with suppress(BlockingIOError):
            self.called = bool(os.read(self._own, 65536))
        return True

    def any_stopped(self) -> bool:
        """Whether a watched waiter has missed its heartbeat."""
        return any(is_stale(os.fstat(file.fd).st_mtime) for file in self._watched)

    def _watch(self, folder: Folder, file: str) -> None:
        with suppress(PermissionError):
            # Open first, then test: a FIFO reports no hang-up that came before it was opened.
            self._watched.append(folder.open(file))
            self._missed |= not self._watched[-1].is_held()


def _is_pipe(fd: int) -> bool:
    return stat.S_ISFIFO(os.fstat(fd).st_mode)
