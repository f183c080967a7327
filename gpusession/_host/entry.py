"""This process's own entry in the ledger: a locked FIFO, with a record beside it."""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import Generic, TypeVar

from .._core import records
from .._core.model import Lease, Waiter
from . import native, witness
from .folder import Folder, is_at
from .location import Location
from .locks import Descriptor

T = TypeVar("T", Lease, Waiter)


class Entry(Generic[T]):
    """It lives as long as its lock, which the kernel drops however the process ends."""

    def __init__(self, location: Location, value: T) -> None:
        self.location = location
        self.value: T = value
        self._file = str(records.name_of(value))
        self._record = f"{value.id}.json"
        self._data = b""
        self._anchor: Descriptor | None = None
        self._witness: Descriptor | None = None
        self.ended = False
        self._lock = threading.RLock()  # The keeper thread writes too.

    @property
    def descriptors(self) -> list[int]:
        """Whoever has these keeps the entry alive. The first is the FIFO."""
        return [d.fd for d in (self._anchor, self._witness) if d and d.fd >= 0]

    def write(self, folder: Folder, value: T | None = None) -> None:
        """Register, register again, or change the record. Only under the ledger's lock."""
        with self._lock:
            if self.ended:
                return
            value = value or self.value
            data = records.encode(value)
            folder.write(self._record, data, via=f"{value.id}.tmp")
            self.value, self._data = value, data
            if isinstance(value, Waiter):
                folder.stamp(self._record, value.turn)
            if not self._anchored():
                self._new_anchor(folder)
            if isinstance(value, Lease) and self._witness is None:
                self._witness = witness.testify(self.location, value.id, value.parts)

    def intact(self) -> bool:
        """Whether others still find the entry as it was written."""
        with self._lock:
            try:
                with Folder(self.location) as folder:
                    found = folder.read(self._record, len(self._data) + 1)
            except OSError:
                return False
            return self._anchored() and found == self._data

    def beat(self) -> None:
        if self._anchor:
            with suppress(OSError):
                native.descriptors.touch(self._anchor.fd)

    def hide(self, folder: Folder) -> None:
        """Leave the ledger without yet waking those who watch this entry."""
        with self._lock:
            self.ended = True
            if self._witness:
                witness.withdraw(self._witness)
            folder.remove(self._file)
            if self._anchor:
                self._anchor.unlock()
            folder.remove(self._record)

    def end(self) -> None:
        """Leave the ledger. It needs no lock, so no stopped process can hold it up."""
        with self._lock:
            try:
                if not self.ended:
                    with suppress(OSError), Folder(self.location) as folder:
                        self.hide(folder)
            finally:
                self.abandon()

    def abandon(self) -> None:
        """End as if the process had died, so that readers allow for memory still being freed."""
        with self._lock:
            self.ended = True
            if self._witness:
                witness.withdraw(self._witness)
            if self._anchor:
                self._anchor.close()

    def _anchored(self) -> bool:
        return self._anchor is not None and is_at(self._anchor.fd, self.location, self._file)

    def _new_anchor(self, folder: Folder) -> None:
        # It gets its name only once it is locked, so no reader takes it for dead or holds it up.
        draft = f"{self.value.id}.new"
        folder.remove(draft)
        old, self._anchor = self._anchor, Descriptor(lambda: folder.create_pipe(draft))
        if old:
            old.close()
        if not self._anchor.try_lock():
            raise BlockingIOError(f"another process has locked {draft}")
        folder.rename(draft, self._file)
