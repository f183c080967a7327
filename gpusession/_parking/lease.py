"""A lease's room in the ledger: offering it, giving it up, and getting it back."""

import math
import os
import time
from collections.abc import Collection, Mapping
from contextlib import suppress

from .._caps.caps import Caps
from .._claim.caller import Caller
from .._claim.lease import HeldLease
from .._claim.waiting import Wait
from .._core import accounting, queue
from .._core.model import Holder, Lease, Offer, Parked, Snapshot, Want
from .._core.queue import TURN_STEP, Verdict
from .._core.sizes import Size
from .._gpu.machine import Machine
from .._ledger import records
from .._ledger.entry import Entry
from .._ledger.scan import Contents, scan
from .._os import processes
from .._os.native import Folder
from ..errors import GpuSessionError, LedgerError


class ParkableLease:
    """Changes a lease in the ledger on behalf of its holder, which cannot act while it is parked.

    *entry* is given if the lease is this process's own.
    """

    def __init__(self, machine: Machine, lease: Lease, entry: Entry[Lease] | None) -> None:
        self.machine, self.id, self._entry = machine, lease.id, entry
        [self.card] = (card for card in machine.cards if card.uuid in lease.parts)
        self._offer: Offer | None = None
        self._offered_at = self._pause_shown_at = 0.0
        self._paused_for: str | None = None
        self._entry_name = str(records.name_of(lease))
        self._return: _ReturningLease | None = None
        #: While its budget is raised for a restore: what it was, and what it is.
        self._raised: tuple[int, int] | None = None
        #: The records that were last written for others, and the entries that are kept for them.
        self._written: dict[str, Lease] = {}
        self._kept: dict[str, Entry[Lease]] = {}

    def offer(self, offer: Offer | None, folder: Folder | None = None) -> None:
        """Publishes its offer to be parked, which has to be repeated every second.

        *folder* is given if the caller holds the ledger's lock.
        """
        name, ledger = records.offer_file(self.id), self.machine.ledger
        if offer == self._offer and (offer is None or time.monotonic() < self._offered_at + 0.5):
            return

        def write(folder: Folder) -> None:
            assert offer is not None
            folder.write(name, records.encode_offer(offer), via=f"{self.id}.tmp")

        if folder:
            write(folder)
        with suppress(OSError), Folder(ledger.location) as folder:
            if offer is None:
                folder.remove(name)
            elif folder.read(name, 64) == records.encode_offer(offer):
                folder.stamp(name)
            else:
                ledger.locked(write, deadline=time.monotonic())
        self._offer, self._offered_at = offer, time.monotonic()

    def show_pause(self, whom: str | None) -> None:
        """Publishes for whom it is paused, which has to be repeated every second."""
        name, ledger = records.pause_file(self.id), self.machine.ledger
        if whom == self._paused_for and time.monotonic() < self._pause_shown_at + 0.5:
            return
        with suppress(OSError, GpuSessionError), Folder(ledger.location) as folder:
            if whom is None:
                folder.remove(name)
            elif folder.read(name, 400) == (text := whom.encode(errors="replace")):
                folder.stamp(name)
            else:
                via = f"{self.id}.tmp"
                ledger.locked(lambda folder: folder.write(name, text, via=via), time.monotonic())
            folder.stamp(self._entry_name)  # It would work if it could, so it is not idle.
        self._paused_for, self._pause_shown_at = whom, time.monotonic()

    def wanted_by(self, snapshot: Snapshot) -> Holder | None:
        """Returns the waiter that this lease is to be parked for, if there is one."""
        verdicts = queue.decide(snapshot, self.machine.gpus.distance)
        found = (
            w for w in snapshot.waiters if w.id in verdicts and self.id in verdicts[w.id].parks
        )
        return next((waiter.holder for waiter in found), None)

    def with_parts(self, leases: Collection[Lease]) -> list[Lease]:
        """Returns this lease, and then those that are parts of it."""
        found = [lease for lease in leases if lease.id == self.id]
        for lease in found:
            found += [e for e in leases if e.parent == lease.id and e.since > lease.since]
        return found

    def users(self, snapshot: Snapshot) -> dict[int, int]:
        """Returns what each of its processes holds on the GPU."""
        ids = {lease.id for lease in self.with_parts(snapshot.leases)}
        readings = (r for r in snapshot.readings if r.card.uuid == self.card.uuid)
        return {p.pid: p.memory or 0 for r in readings for p in r.processes if p.lease in ids}

    def give_up(self) -> None:
        """Frees its room. The parts go first, or they would count as leases of their own."""

        def write(folder: Folder) -> None:
            for lease in reversed(self._to_rewrite(folder)):
                if not lease.released:
                    parked = Parked(time.time(), self._own_budget(lease))
                    self._write(folder, lease._replace(parked=parked))

        self.machine.ledger.locked(write, deadline=None)
        self.machine.ledger.wake_lookouts()

    def regain(
        self, needed: int, caller: Caller, timeout: float, *, low: bool, first: bool
    ) -> None:
        """Blocks until it has its room again. *first* puts it ahead of its priority's waiters."""
        contents = self.machine.ledger.read(self.machine.uuids)
        lease = self._own(contents)
        if lease.parked is None:  # As after a launcher that was killed halfway.
            self.machine.ledger.locked(self.take_back, deadline=None)
            return
        size = lease.size if lease.size.whole else Size(nbytes=max(lease.parked.budget, needed))
        want = Want(size, 1, (self.card.uuid,), "order", replaces=self.id, low=low, returning=True)
        want = want._replace(limits=lease.limits)
        if first:
            ahead = [w.turn for w in contents.waiters if w.want.returning and w.want.low == low]
            earliest = min((w.turn for w in contents.waiters), default=time.time_ns())
            caller.turn = max(ahead) + TURN_STEP if ahead else earliest - 10**8
        self._raised = (lease.parked.budget, needed) if needed > lease.parked.budget else None
        self._return = _ReturningLease(self, lease)
        try:
            Wait(self._return, want, timeout, caller).until_granted()
        finally:
            self._return = None

    def stop_waiting(self) -> None:
        """Makes a call of `regain` in another thread raise."""
        if waiting := self._return:
            waiting.cancel_wait()

    def take_back(self, folder: Folder, room: accounting.Room | None = None) -> None:
        uuid = self.card.uuid
        for lease in self._to_rewrite(folder):
            if lease.parked:
                # What it used beyond its budget must not look free while it is on its way back.
                raised = self._raised if lease.id == self.id else None
                part = lease.parts[uuid]._replace(
                    budget=raised[1] if raised else lease.parked.budget
                )
                if room:
                    part = part._replace(outsiders=room.outsiders, measured=room.measured)
                lease = lease._replace(parts={uuid: part}, released=False, parked=None)
                self._write(folder, lease._replace(granted=time.time()))
                folder.stamp(str(records.name_of(lease)))  # Its time away was not idle time.

    def settle(self) -> None:
        """Lowers a budget that was raised for the restore, now that NVML shows all its use."""

        def write(folder: Folder) -> None:
            for lease in self._to_rewrite(folder)[:1]:
                part = lease.parts[self.card.uuid]._replace(budget=self._own_budget(lease))
                self._write(folder, lease._replace(parts={self.card.uuid: part}))

        with suppress(GpuSessionError):
            if self._raised:
                self.machine.ledger.locked(write, deadline=time.monotonic() + 5)
        self._raised = None

    def keep_listed(self, *, is_held: bool) -> None:
        """Keeps the entries of held processes in a ledger that has been deleted.

        They cannot register again themselves, and would so block their whole GPU. Each replaces
        the entry that was kept for it when it runs again.
        """
        for id, entry in list(self._kept.items()):
            if not entry.is_listed() or _has_died(entry.value):
                self._kept.pop(id).abandon()

        def write(folder: Folder) -> None:
            for lease in filter(self._is_missing, list(self._written.values())):
                if lease.id not in self._kept:
                    self._kept[lease.id] = Entry(self.machine.ledger.location, lease)
                self._kept[lease.id].write(folder, lease)

        if is_held and any(map(self._is_missing, list(self._written.values()))):
            with suppress(GpuSessionError):
                self.machine.ledger.locked(write, deadline=time.monotonic())
                self.machine.ledger.wake_lookouts()
        elif not is_held:
            self._written.clear()

    def close(self) -> None:
        self.offer(None)
        while self._kept:
            self._kept.popitem()[1].abandon()

    def _is_missing(self, lease: Lease) -> bool:
        names, path = (
            (records.name_of(lease), f"{lease.id}.json"),
            self.machine.ledger.location.path,
        )
        return not all(os.path.exists(f"{path}/{name}") for name in names) and not _has_died(lease)

    def _own_budget(self, lease: Lease) -> int:
        budget = lease.parts[self.card.uuid].budget
        is_raised = lease.id == self.id and self._raised and self._raised[1] == budget
        return self._raised[0] if self._raised and is_raised else budget

    def _to_rewrite(self, folder: Folder) -> list[Lease]:
        """Returns this lease and its parts. What we last wrote stands in for a deleted record."""
        leases = scan(folder, self.machine.uuids).leases
        found = self.with_parts([e if e.holder else self._written.get(e.id, e) for e in leases])
        if not all(lease.holder for lease in found):
            raise LedgerError("Its record is missing from the ledger.")
        return found

    def _own(self, contents: Contents) -> Lease:
        for lease in contents.leases:
            if lease.id == self.id and lease.holder:
                return lease
        raise LedgerError("Its lease is missing from the ledger.")

    def _write(self, folder: Folder, lease: Lease) -> None:
        if self._entry and lease.id == self.id:
            self._entry.write(folder, lease._replace(offer=None, idle_since=None))
        else:
            folder.write(f"{lease.id}.json", records.encode(lease), via=f"{lease.id}.tmp")
            self._written[lease.id] = lease


def _has_died(lease: Lease) -> bool:
    return lease.holder is None or processes.stat(lease.holder.pid).gone


class _ReturningLease(HeldLease):
    """Stands in line for a parked lease, and passes its grant on to that."""

    def __init__(self, parked: ParkableLease, lease: Lease) -> None:
        assert lease.holder is not None
        super().__init__(parked.machine, Caps(), lease.holder.label)
        self._parked, self.holder = parked, lease.holder

    def held(self, uuids: Collection[str]) -> dict[str, int]:
        return {}

    def accept(
        self,
        folder: Folder,
        snapshot: Snapshot,
        verdict: Verdict,
        want: Want,
        held: Mapping[str, int],
    ) -> None:
        self._parked.take_back(folder, verdict.rooms[self._parked.card.uuid])

    def revert(self, before: Lease | None) -> None:
        self._parked.give_up()


class WaiterWatch:
    """Looks at the ledger for all of a process's parkable leases, and only if it has changed."""

    def __init__(self) -> None:
        self._seen: object = None
        self._snapshot: Snapshot | None = None
        self._looked_at = -math.inf

    def snapshot(self, machine: Machine) -> Snapshot | None:
        """Returns the state of the machine, or None if nobody waits."""
        with suppress(OSError, GpuSessionError):
            path = machine.ledger.location.path
            seen, age = (path, os.stat(path).st_mtime_ns), time.monotonic() - self._looked_at
            if (seen != self._seen and age > 0.05) or age > 1:
                self._seen, self._looked_at, self._snapshot = seen, time.monotonic(), None
                if any(name.startswith("wait.") for name in os.listdir(path)):
                    self._snapshot = machine.glance(())[0]
        return self._snapshot
