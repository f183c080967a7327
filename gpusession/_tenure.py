"""A lease while it is held: its entry in the ledger, its size, and its upkeep."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from ._adapters.caps import Caps
from ._core import accounting
from ._core.model import Card, Holder, Lease, Part, Reading, Snapshot, Want
from ._core.queue import Verdict
from ._core.sizes import GiB, MiB, Size, budget_for, show
from ._host import console, driver, processes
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
        self._granted: Mapping[str, int] = {}
        #: The most that we can be holding from an earlier, larger budget, by UUID.
        self._ceiling: dict[str, int] = {}
        self.peak: int | None = None
        self._ever_unseen = False
        #: In words, the first time that the holder's process tree was seen over its budget.
        self.overrun: str | None = None
        self._overrun_told = False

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
            now = snapshot.now
            rooms = accounting.rooms(snapshot) if want.parent else verdict.rooms
            parts = {
                uuid: Part(budget, held.get(uuid, 0), rooms[uuid].outsiders, rooms[uuid].measured)
                for uuid, budget in verdict.grant.items()
            }
            within = verdict.rooms[next(iter(parts))].within
            if self.entry is None:
                since = max(now, within.since + 0.001) if within else now
                lease = Lease(fresh_id(), self._holder, parts, want.size, since, now, want.parent)
                self.entry = Entry(self.machine.ledger.location, lease)
            self.entry.write(folder, self.lease._replace(parts=parts, size=want.size, granted=now))
            self.readings = [verdict.rooms[uuid].reading for uuid in parts]
            self._granted = verdict.grant

        def undo() -> None:
            if before is None:
                self.end()
                self.entry = None
            elif self.entry:
                self.entry.value = before
                self.machine.ledger.save(self.entry)

        before = self.entry.value if self.entry else None
        if before:
            self._raise_ceiling(before)
        held = self._held(want.gpus)
        Claim(self.machine, self._holder, want, timeout).run(record, undo, check)

    def at_least(self, size: Size) -> Size:
        """*size*, or more if a pool whose limit was fixed under this lease may yet fill more."""
        running, floor = self._caps.running(), 0
        for uuid, ordinal in self._ordinals(list(self._granted)).items():
            fixed = sum(adapter.reach(ordinal) for adapter in running)
            floor = max(floor, min(budget_for(fixed), self._granted[uuid])) if fixed else floor
        asked = [size.nbytes or (size.share or 1) * reading.capacity for reading in self.readings]
        if not floor or size.whole or min(asked) >= floor:
            return size
        names = " and ".join(a.title for a in running if a.reach(0))
        console.warn(
            f"The budget stays at {show(floor)}, not {size}: the memory limit of {names} cannot "
            "change once it has started. Restart the process to make it smaller."
        )
        return Size(nbytes=floor)

    def announce_size(self) -> None:
        """After a resize, once the frameworks have given back what they can."""
        assert self.entry is not None
        with suppress(GpuSessionError):  # The keeper tries again.
            self._report_held(self.entry, self.use())
        self.machine.ledger.nudge()

    def leftovers(self) -> Tenure:
        """The idle entry that follows this lease."""
        idle = Tenure(self.machine, self._caps, self._holder)
        idle.readings, idle._granted = self.readings, self._granted
        idle._raise_ceiling(self.lease)
        idle.go_idle(self.lease.parts, self.lease.parent, self.lease.granted)
        return idle

    def go_idle(self, parts: Mapping[str, Part], parent: str | None, granted: float = 0) -> None:
        """Note what this process holds, so that it never waits for its own context."""
        held = self._held(list(parts))
        parts = {uuid: p._replace(budget=0, held=held.get(uuid, 0)) for uuid, p in parts.items()}
        lease = Lease(fresh_id(), self._holder, parts, Size(), time.time(), granted, parent, True)
        self.entry = Entry(self.machine.ledger.location, lease)
        with suppress(GpuSessionError):  # The keeper tries again.
            self.machine.ledger.save(self.entry)

    def end(self) -> None:
        if self.entry:
            self.entry.end()

    def hand_to(self, pid: int) -> None:
        """Name the process that was given our descriptors, and may outlive us, as the holder."""
        entry, self._holder = self.entry, self._holder._replace(pid=pid)
        assert entry is not None
        self.machine.ledger.locked(
            lambda folder: entry.write(folder, entry.value._replace(holder=self._holder)),
            deadline=time.monotonic(),
        )

    def end_with_process(self) -> None:
        """That process has ended. What it left running keeps the FIFO open, so ring as well."""
        assert self.entry is not None
        self.entry.abandon()
        self.machine.ledger.nudge()

    def use(self) -> Mapping[str, int | None]:
        """What the holder's process tree uses on each GPU, where NVML tells."""
        lease, gpus = self.lease, self.machine.gpus
        readings = [gpus.read(card) for card in self.machine.cards if card.uuid in lease.parts]
        snapshot = Snapshot(tuple(processes.attribute(r, [lease]) for r in readings if r), (lease,))
        pid = lease.holder.pid if lease.holder else None
        if any(p.lease and p.pid != pid for r in snapshot.readings for p in r.processes):
            # A descendant may hold a lease of its own, which only the ledger knows.
            snapshot, _ = self.machine.glance(lease.parts)
        found = accounting.use_of(snapshot, lease)
        self._ever_unseen |= None in found.values()
        # That nothing was seen says little, if at times nothing could be seen.
        most = max(self.peak or 0, *(amount or 0 for amount in found.values()))
        self.peak = None if self._ever_unseen and not most else most
        for card in () if lease.idle or self.overrun else self.cards:
            used, budget = found[card.uuid] or 0, lease.parts[card.uuid].budget
            if used > budget:
                self.overrun = (
                    f"This job uses {used // MiB} MiB on GPU {card.index}, which is over its "
                    f"budget of {budget // MiB} MiB."
                )
        return found

    def upkeep(self) -> None:
        """What the keeper thread does once a second."""
        entry = self.entry
        assert entry is not None
        if entry.ended:
            return
        if not entry.intact():
            self.machine.ledger.save(entry)
            self.machine.ledger.nudge()
        if self.machine.simulated:
            return
        self._report_held(entry, self.use())
        self._caps.inspect()
        self._warn_of_overrun()

    def _warn_of_overrun(self) -> None:
        if self.overrun and not self._overrun_told:
            self._overrun_told = True
            console.warn(
                f"{self.overrun} Jobs beside it may run out of memory. Ask for more, or use MPS "
                "for a limit that the driver enforces."
            )

    def _report_held(self, entry: Entry[Lease], use: Mapping[str, int | None]) -> None:
        """Keep the record true for readers in containers."""
        unknown = self._held([uuid for uuid in use if use[uuid] is None])
        held = {}
        for uuid, part in entry.value.parts.items():
            # Within the budget the figure matters only to children, and ours can ask NVML.
            known = use[uuid] or 0
            held[uuid] = unknown.get(uuid, known if known > part.budget else 0)

        def record(folder: Folder) -> None:
            # Read under the lock: a resize may just have changed it.
            parts = {uuid: p._replace(held=held[uuid]) for uuid, p in entry.value.parts.items()}
            entry.write(folder, entry.value._replace(parts=parts))

        if any(abs(held[uuid] - entry.value.parts[uuid].held) > 64 * MiB for uuid in held):
            self.machine.ledger.locked(record, deadline=time.monotonic())

    def _held(self, uuids: Sequence[str]) -> dict[str, int]:
        """Our own estimate of our use, for readers that NVML does not tell."""
        running, held = self._caps.running(), {}
        for uuid, ordinal in self._ordinals(uuids).items():
            if driver.has_context(ordinal):
                pools = sum(adapter.held(ordinal) for adapter in running)
                # With no framework to ask, it may be anything that the last budget allowed.
                held[uuid] = _CONTEXT + pools if running else self._lower_ceiling(uuid) or _CONTEXT
        return held

    def _raise_ceiling(self, lease: Lease) -> None:
        self._ceiling = {uuid: max(p.budget, p.held) for uuid, p in lease.parts.items()}

    def _lower_ceiling(self, uuid: str) -> int:
        """We cannot be holding more than is in use on the whole card."""
        if uuid not in self._ceiling:
            return 0
        [card] = (card for card in self.cards if card.uuid == uuid)
        if reading := self.machine.gpus.read(card):
            self._ceiling[uuid] = min(self._ceiling[uuid], reading.used)
        return self._ceiling[uuid]

    def _ordinals(self, uuids: Sequence[str]) -> dict[str, int]:
        seen = driver.visible()
        return {uuid: seen.index(driver.bare(uuid)) for uuid in uuids if driver.bare(uuid) in seen}
