"""This process's own entry in the ledger: a locked FIFO, with a record beside it."""

import os
from contextlib import suppress
from typing import Generic, TypeVar

from .._core.model import Lease, Waiter
from .._os.descriptors import LOCK, Descriptor
from .._os.files import Location
from .._os.native import Folder, is_at, locks
from . import byte_locks, records

T = TypeVar("T", Lease, Waiter)


class Entry(Generic[T]):
    """A lease or a place in line, as this process has written it into the ledger.

    It lives as long as its lock, which the kernel drops however the process ends. The upkeep thread
    uses it too, so its methods take `LOCK`.
    """

    def __init__(self, location: Location, value: T) -> None:
        self.location = location
        self.value: T = value
        self._file = str(records.name_of(value))
        self._record = f"{value.id}.json"
        self._data = b""
        self._fifo: Descriptor | None = None
        self._byte_locks: Descriptor | None = None
        self.ended = self._closed = False

    @property
    def descriptors(self) -> list[int]:
        """The descriptors that keep the entry alive, in any process. The first is the FIFO."""
        return [d.fd for d in (self._fifo, self._byte_locks) if d and d.fd >= 0]

    def write(self, folder: Folder, value: T | None = None) -> None:
        """Register, register again, or change the record. The caller holds the ledger's lock."""
        with LOCK:
            if self.ended:
                return
            value = value or self.value
            data = records.encode(value)
            try:
                folder.write(self._record, data, via=f"{value.id}.tmp")
                self.value, self._data = value, data
            except BaseException:
                # If Ctrl-C came just after the write, others already go by the new record.
                if folder.read(self._record, len(data) + 1) == data:
                    self.value, self._data = value, data
                raise
            if isinstance(value, Waiter):
                folder.stamp(self._record, value.turn)
            if not self.is_listed():
                self._make_fifo(folder)
            if isinstance(value, Lease) and self._byte_locks is None:
                self._byte_locks = byte_locks.take(self.location, value.id, value.parts)

    def intact(self) -> bool:
        """Whether others still find the entry as it was written."""
        with LOCK:
            try:
                with Folder(self.location) as folder:
                    found = folder.read(self._record, len(self._data) + 1)
            except OSError:
                return False
            return self.is_listed() and found == self._data

    def wake(self) -> None:
        """End the sleep of a waiter in another thread."""
        with LOCK, suppress(OSError):
            if self._fifo:
                os.write(self._fifo.fd, b"!")

    def heartbeat(self) -> None:
        """Touch the entry, to show that a waiter is not stopped or that a lease is not idle."""
        if self._fifo:
            with suppress(OSError):
                locks.touch(self._fifo.fd)

    def hide(self, folder: Folder) -> None:
        """Leave the ledger without yet waking those who watch this entry."""
        with LOCK:
            self.ended = True
            if self._byte_locks:
                byte_locks.release(self._byte_locks)
            folder.remove(self._file)
            if self._fifo:
                self._fifo.unlock()
            folder.remove(self._record)
            folder.remove(f"{self.value.id}.new")

    def end(self) -> None:
        """Leave the ledger. It needs no lock, so no stopped process can hold it up."""
        with LOCK:
            if not self._closed:
                with suppress(OSError), Folder(self.location) as folder:
                    self.hide(folder)
                self.abandon()

    def abandon(self) -> None:
        """End as if the process had died, so that readers allow for memory still being freed."""
        with LOCK:
            self.ended = True
            if self._byte_locks:
                byte_locks.release(self._byte_locks)
            if self._fifo:
                self._fifo.close()
            self._closed = True

    def is_listed(self) -> bool:
        return self._fifo is not None and is_at(self._fifo.fd, self.location, self._file)

    def _make_fifo(self, folder: Folder) -> None:
        # It gets its name only once it is locked, so no reader takes it for dead or holds it up.
        draft = f"{self.value.id}.new"
        folder.remove(draft)
        old, self._fifo = self._fifo, folder.create_pipe(draft)
        if old:
            old.close()
        if not self._fifo.try_lock():
            raise BlockingIOError(f"another process has locked {draft}")
        folder.rename(draft, self._file)
