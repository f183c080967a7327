"""A lease while it is held: its entry in the ledger, its size, and its upkeep."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from ._adapters.caps import Caps
from ._core import accounting
from ._core.model import Card, Holder, Lease, Part, Reading, Snapshot, Want
from ._core.queue import Verdict
from ._core.sizes import GiB, MiB, Size, budget_for
from ._host import driver, processes
from ._host.entry import Entry
from ._host.folder import Folder, fresh_id
from ._host.machine import Machine
from ._host.waiting import Claim
from .errors import GpuSessionError

#: The most that a context and its libraries are taken to hold, where NVML does not say.
_CONTEXT = GiB


class Tenure:
    """It starts empty. An idle one records memory that a process without a session still holds."""

    def __init__(self, machine: Machine, caps: Caps, holder: Holder) -> None:
        self.machine = machine
        self._caps = caps
        self._holder = holder
        self.entry: Entry[Lease] | None = None
        self.readings: list[Reading] = []
        #: The budgets as admitted. The lease's own may be larger: see `_reach`.
        self.asked: list[int] = []
        self.peak: int | None = None

    @property
    def lease(self) -> Lease:
        assert self.entry is not None
        return self.entry.value

    @property
    def cards(self) -> list[Card]:
        return [reading.card for reading in self.readings]

    def claim(self, want: Want, timeout: float | None, check: Callable[[Verdict], None]) -> None:
        """Get the lease, or with `want.replaces` as its own id, a new size for it."""

        def record(folder: Folder, snapshot: Snapshot, verdict: Verdict) -> None:
            now = time.time()
            rooms = accounting.rooms(snapshot) if want.parent else verdict.rooms
            parts = {
                uuid: Part(
                    max(budget, reach.get(uuid, 0)), held.get(uuid, 0), rooms[uuid].outsiders
                )
                for uuid, budget in verdict.grant.items()
            }
            within = verdict.rooms[next(iter(parts))].within
            if self.entry is None:
                since = max(now, within.since + 0.001) if within else now
                lease = Lease(fresh_id(), self._holder, parts, want.size, since, now, want.parent)
                self.entry = Entry(self.machine.ledger.location, lease)
            # A share that a fixed pool has stretched is no longer that share.
            stretched = any(parts[uuid].budget > budget for uuid, budget in verdict.grant.items())
            size = Size(nbytes=max(p.budget for p in parts.values())) if stretched else want.size
            self.entry.write(folder, replace(self.lease, parts=parts, size=size, granted=now))
            self.readings = [verdict.rooms[uuid].reading for uuid in parts]
            self.asked = list(verdict.grant.values())

        held = self._held(want.gpus)
        reach = self._reach() if self.entry else {}
        Claim(self.machine, self._holder, want, timeout).run(record, check)

    def announce_size(self) -> None:
        """After a resize, once the frameworks have given back what they can."""
        assert self.entry is not None
        with suppress(GpuSessionError):  # The keeper tries again.
            self._report_held(self.entry)
        self.machine.ledger.nudge()

    def note_leftovers(
        self, uuids: Sequence[str], parent: str | None, after: Lease | None = None
    ) -> None:
        """Become an idle entry, so that this process never waits for its own context."""
        now, held = time.time(), self._held(uuids)
        parts = {
            u: Part(0, held.get(u, 0), after.parts[u].outsiders if after else None) for u in uuids
        }
        lease = Lease(
            fresh_id(),
            self._holder,
            parts,
            Size(),
            now,
            after.granted if after else now,
            parent,
            True,
        )
        self.entry = Entry(self.machine.ledger.location, lease)
        with suppress(GpuSessionError):  # The keeper tries again.
            self.machine.ledger.save(self.entry)

    def end(self) -> None:
        if self.entry:
            self.entry.end()

    def use(self) -> Mapping[str, int | None]:
        """What the holder's process tree uses on each GPU, where NVML tells."""
        lease, gpus = self.lease, self.machine.gpus
        readings = [gpus.read(card) for card in self.machine.cards if card.uuid in lease.parts]
        snapshot = Snapshot(tuple(processes.attribute(r, [lease]) for r in readings if r), (lease,))
        pid = lease.holder.pid if lease.holder else None
        if any(p.lease and p.pid != pid for r in snapshot.readings for p in r.processes):
            # A descendant may hold a lease of its own, which only the ledger knows.
            snapshot = self.machine.glance(lease.parts)
        found = accounting.use_of(snapshot, lease)
        known = [amount for amount in found.values() if amount is not None]
        if known:
            self.peak = max(self.peak or 0, *known)
        return found

    def upkeep(self) -> None:
        """What the keeper thread does once a second."""
        entry = self.entry
        assert entry is not None
        if not entry.intact():
            self.machine.ledger.save(entry)
            self.machine.ledger.nudge()
        if self.machine.simulated:
            return
        if None in self.use().values():
            self._report_held(entry)
        self._caps.inspect()

    def _report_held(self, entry: Entry[Lease]) -> None:
        held = self._held(list(entry.value.parts))

        def record(folder: Folder) -> None:
            # Read under the lock: a resize may just have changed it.
            parts = {
                uuid: replace(p, held=held.get(uuid, 0)) for uuid, p in entry.value.parts.items()
            }
            entry.write(folder, replace(entry.value, parts=parts))

        if any(abs(held[uuid] - entry.value.parts[uuid].held) > 64 * MiB for uuid in held):
            self.machine.ledger.locked(record, deadline=time.monotonic())

    def _held(self, uuids: Sequence[str]) -> dict[str, int]:
        """Our own estimate of our use, for readers that NVML does not tell."""
        running = self._caps.running()
        return {
            uuid: _CONTEXT * driver.has_context(ordinal) + sum(a.held(ordinal) for a in running)
            for uuid, ordinal in self._ordinals(uuids).items()
        }

    def _reach(self) -> dict[str, int]:
        """The budget that pools with a fixed limit may yet fill. A shrink stops there."""
        running, reach = self._caps.running(), {}
        for uuid, ordinal in self._ordinals(list(self.lease.parts)).items():
            fixed = sum(adapter.reach(ordinal) for adapter in running)
            if fixed:
                reach[uuid] = min(budget_for(fixed), self.lease.parts[uuid].budget)
        return reach

    def _ordinals(self, uuids: Sequence[str]) -> dict[str, int]:
        seen = driver.visible()
        return {uuid: seen.index(driver.bare(uuid)) for uuid in uuids if driver.bare(uuid) in seen}
