"""What a launcher does for the parking of one job. It costs little until that is needed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._caps import console
from .._core.model import Lease
from .._core.request import Request
from .._gpu.machine import Machine
from .._history import orders
from .._history.record import Record
from .._ledger.entry import Entry
from .family import Family

if TYPE_CHECKING:
    from .parking import JobParker

#: What a launcher has said already. A sweep of a thousand tasks says it once.
_told: set[str] = set()


class GivingWay:
    """*entry* is given if the lease is this process's own."""

    def __init__(
        self,
        machine: Machine,
        lease: Lease,
        entry: Entry[Lease] | None,
        request: Request,
        record: Record,
        pid: int,
        name: str,
    ) -> None:
        self._machine, self._lease, self._entry = machine, lease, entry
        self._request, self._record, self._pid, self._name = request, record, pid, name
        self._parker: JobParker | None = None
        if request.low and not lease.parent:
            self._prepare()

    @property
    def pause(self) -> float:
        """The seconds until the next `tick` is due."""
        return 0.1 if self._parker else 0.5

    @property
    def parked_seconds(self) -> float:
        return self._parker.parked_seconds if self._parker else 0

    @property
    def is_parked(self) -> bool:
        return bool(self._parker and self._parker.cargo)

    def tick(self) -> None:
        token = self._record.token
        if not self._parker and token and orders.read(self._record.folder, token.name):
            self._prepare()
            if not self._parker:
                orders.withdraw(self._record.folder, token.name)
        if self._parker:
            self._parker.tick()

    def close(self) -> tuple[int, str | None]:
        """If it has ended while parked, gives the signal that it was sent, and a note."""
        if not self._parker:
            return 0, None
        was_parked = self._parker.is_held
        self._parker.close()
        self._record.fields["parking"] = None
        if self._parker.loss or not was_parked:
            return 0, self._parker.loss
        tracer = self._parker.tracer
        return tracer.ended_by if tracer else 0, "It was ended while it was parked."

    def _prepare(self) -> None:
        from .._parking import obstacles
        from .._parking.room import Room
        from .parking import JobParker

        if why := obstacles.of_lease(self._machine, self._lease, mps=self._request.mps):
            if why not in _told:
                _told.add(why)
                console.say(f"{self._name} will keep its room and not be parked, since {why}.")
            self._record.save(note=f"It cannot be parked, since {why}.")
            return
        family = Family(self._pid, token=self._record.fields.get("token"))
        room = Room(self._machine, self._lease, self._entry)
        self._parker = JobParker(room, family, self._record, low=self._request.low, name=self._name)
