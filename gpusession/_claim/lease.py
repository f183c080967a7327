"""A lease while it is held: its entry in the ledger, and the upkeep of that entry."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Mapping
from contextlib import suppress

from .._caps import driver
from .._caps.caps import Caps
from .._core import accounting
from .._core.model import Card, Holder, Lease, Part, Reading, Snapshot, Waiter, Want
from .._core.queue import Verdict
from .._core.sizes import WHOLE, MiB, Size
from .._core.text import LONGEST_LABEL
from .._gpu.machine import Machine
from .._ledger.entry import Entry
from .._os.files import fresh_id
from .._os.native import Folder, system
from ..errors import GpuSessionError
from .activity import Activity
from .caller import program_name
from .usage import Estimate, Meter
from .watchdog import Watchdog


def this_holder(label: str | None) -> Holder:
    label = label or program_name()[:LONGEST_LABEL]
    return Holder(os.getpid(), system.user(), system.uid(), system.on_host(), label)


class HeldLease:
    """This process's side of a lease. It has no entry in the ledger until it is granted.

    A released one records memory that is held without a session.
    """

    def __init__(self, machine: Machine, caps: Caps, label: str | None) -> None:
        self.machine = machine
        self.holder = this_holder(label)
        self.entry: Entry[Lease] | None = None
        #: The lease's GPUs as they were at the latest grant.
        self.readings: list[Reading] = []
        #: What a share is a share of, on the smallest of them.
        self.offer = 0
        #: While a thread waits for a grant, its place in line; and whether that wait is to end.
        self.wait: Entry[Waiter] | None = None
        self.cancelled = False
        self.meter = Meter(machine)
        self.estimate = Estimate(machine, caps)
        self._caps = caps
        self.activity = Activity(machine)
        self.watchdog = Watchdog(machine, caps)
        self._last_grant: Lease | None = None

    @property
    def record(self) -> Lease:
        assert self.entry is not None
        return self.entry.value

    @property
    def cards(self) -> list[Card]:
        return [reading.card for reading in self.readings]

    @property
    def descriptors(self) -> list[int]:
        """The descriptors that keep the lease alive, in any process that has them."""
        return self.entry.descriptors if self.entry else []

    @property
    def budget(self) -> int:
        """The smallest of its budgets, if it has several GPUs."""
        return min(part.budget for part in self.record.parts.values())

    def accept(
        self,
        folder: Folder,
        snapshot: Snapshot,
        verdict: Verdict,
        want: Want,
        held: Mapping[str, int],
    ) -> None:
        """Write down a grant, under the lock under which it was decided."""
        now, rooms = snapshot.now, accounting.rooms(snapshot) if want.parent else verdict.rooms
        parts = {
            uuid: Part(budget, held.get(uuid, 0), rooms[uuid].outsiders, rooms[uuid].measured)
            for uuid, budget in verdict.grant.items()
        }
        size = verdict.size_for(want)
        if self.entry is None:
            within = verdict.rooms[next(iter(parts))].within
            since = max(now, within.since + 0.001) if within else now
            lease = Lease(fresh_id(), self.holder, parts, size, since, now, want.parent)
            self.activity.start()
            self.activity.expected, self.activity.guessed = want.load, want.guessed_load
            lease = lease._replace(idle_after=self.activity.idle_after, watcher=os.getpid())
            lease = want.as_lease(lease)
            self.entry = Entry(self.machine.ledger.location, lease)
        self.readings = [verdict.rooms[uuid].reading for uuid in parts]
        self.offer = min(verdict.rooms[uuid].offer for uuid in parts)
        self.entry.write(folder, self.record._replace(parts=parts, size=size, granted=now))

    def held(self, uuids: Collection[str]) -> dict[str, int]:
        """Estimate what this process has on these GPUs already."""
        return self.estimate.held(uuids)

    def at_least(self, size: Size) -> Size:
        """Return *size*, or more if a pool whose limit was fixed under this lease may fill more."""
        parts = (self._last_grant or self.record).parts
        return self.estimate.at_least(size, {r: parts[r.card.uuid].budget for r in self.readings})

    def cancel_wait(self) -> None:
        """End the wait of another thread."""
        self.cancelled = True
        if wait := self.wait:
            wait.wake()

    def stop_waiting(self) -> None:
        if self.wait:
            self.wait.end()
        self.wait = None

    def revert(self, before: Lease | None) -> None:
        """Take back a grant that cannot stand."""
        if before is None:
            self.end()
            self.entry = None
        elif self.entry:
            self.entry.value = before
            self.machine.ledger.save(self.entry)

    def announce_size(self) -> None:
        """Tell the waiters of a resize, once the frameworks have given back what they can."""
        with suppress(GpuSessionError):  # The upkeep tries again.
            self._record_use()
        self.machine.ledger.wake_lookouts()

    def follow(self, ended: HeldLease) -> None:
        """Become the record of what is left of a lease."""
        record = ended.record
        self.readings, self._last_grant = ended.readings, record
        self.estimate.may_still_hold(record)
        self.note_leftovers(record.parts, record.parent, record)

    def note_leftovers(
        self, parts: Mapping[str, Part], parent: str | None, ended: Lease | None = None
    ) -> None:
        """Note what this process holds, so that it never waits for its own context."""
        held = self.estimate.held(list(parts))
        parts = {uuid: p._replace(budget=0, held=held.get(uuid, 0)) for uuid, p in parts.items()}
        lease = Lease(fresh_id(), self.holder, parts, WHOLE, time.time(), 0, parent, True)
        if ended:
            lease = lease._replace(granted=ended.granted, limits=ended.limits, server=ended.server)
        self.entry = Entry(self.machine.ledger.location, lease)
        with suppress(GpuSessionError):  # The upkeep tries again.
            self.machine.ledger.save(self.entry)

    def end(self) -> None:
        if self.entry:
            self.entry.end()

    def hand_to(self, pid: int) -> None:
        """Name the process that was given our descriptors, and may outlive us, as the holder."""
        self._write_holder(self.holder._replace(pid=pid))

    def rename(self, label: str | None) -> None:
        self._write_holder(self.holder._replace(label=label or program_name()[:LONGEST_LABEL]))

    def name_server(self, server: str) -> None:
        """Record the MPS server that it has become a client of since its grant."""
        assert self.entry is not None
        self.entry.value = self.record._replace(server=server)
        self.machine.ledger.save(self.entry)

    def end_with_process(self) -> None:
        """End the lease after the process that it was handed to has ended.

        What that process left running keeps the FIFO open, so the waiters have to be woken.
        """
        assert self.entry is not None
        self.entry.abandon()
        self.machine.ledger.wake_lookouts()

    def upkeep(self) -> None:
        """Keep the entry true, and watch the lease's processes. It is called once a second."""
        if self.entry is None or self.entry.ended:
            return
        if not self.entry.intact():
            self.machine.ledger.save(self.entry)
            self.machine.ledger.wake_lookouts()
        if self.record.parked:
            self.activity.start()  # Its time away is not idle time.
        if self.record.parked or driver.parked is not None:
            return
        self._record_use()
        self._caps.inspect()
        if not self.record.released:
            if self.activity.may_be_working(self.record):
                self.entry.heartbeat()
            self._publish_work()
            self.watchdog.look(self.record, self.meter.overrun)

    def _publish_work(self) -> None:
        entry, working, load = self.entry, self.activity.working, self.activity.published_load()
        assert entry is not None
        before = entry.value.load
        if before and load:
            differences = load.share - before.share, load.while_working - before.while_working
            load = load if max(map(abs, differences)) > 0.05 else before

        def write(folder: Folder) -> None:
            entry.write(folder, entry.value._replace(working=working, load=load))

        if (working, load) != (entry.value.working, before):
            self.machine.ledger.locked(write, deadline=time.monotonic())

    def _write_holder(self, holder: Holder) -> None:
        entry, self.holder = self.entry, holder
        assert entry is not None
        self.machine.ledger.locked(
            lambda folder: entry.write(folder, entry.value._replace(holder=holder)),
            deadline=time.monotonic(),
        )

    def _record_use(self) -> None:
        """Keep the record true for readers in containers."""
        entry, use = self.entry, self.meter.read(self.record)
        assert entry is not None
        held = self.estimate.held([uuid for uuid in use if use[uuid] is None])
        for uuid, part in entry.value.parts.items():
            # Within the budget the figure matters only to children, and ours can ask NVML.
            known = use[uuid] or 0
            held.setdefault(uuid, known if known > part.budget else 0)

        def write(folder: Folder) -> None:
            # Read under the lock: a resize may just have changed it.
            parts = {uuid: p._replace(held=held[uuid]) for uuid, p in entry.value.parts.items()}
            entry.write(folder, entry.value._replace(parts=parts))

        if any(abs(held[uuid] - entry.value.parts[uuid].held) > 64 * MiB for uuid in held):
            self.machine.ledger.locked(write, deadline=time.monotonic())
