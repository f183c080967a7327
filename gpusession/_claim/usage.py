"""How much GPU memory a lease's holder uses: as NVML measures it, or as its frameworks tell."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from .._caps import console, driver
from .._caps.caps import Caps
from .._core import accounting
from .._core.model import Card, Lease, Reading, Snapshot
from .._core.sizes import GiB, MiB, Size, budget_for, show
from .._gpu.attribution import attribute
from .._gpu.machine import Machine

if TYPE_CHECKING:
    from .._caps.caps import Mark

#: The most that a context and its libraries are taken to hold, where NVML does not say.
_CONTEXT = GiB


class Meter:
    """NVML's figures for the holder's process tree."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._ever_unseen = False
        self.peak: int | None = None
        #: In words, the first time that the tree was seen over its budget.
        self.overrun: str | None = None
        #: The high-water marks that the holder's descendants have reported.
        self.reported: list[Mark] = []
        self._caps: Caps | None = None
        self._marks_before: list[Mark] = []
        self._samples: list[dict[tuple[str, int], int]] = []
        self._cards_used: object = None

    def start(self, caps: Caps, *, err_high: bool) -> None:
        """Note the frameworks' high-water marks, which may be those of an earlier session."""
        self._caps = caps
        self._marks_before = [] if err_high else caps.high_water()

    def need(self, *, with_caches: bool = False) -> int | None:
        """Return the peak, with the spikes between two samples."""
        before = {gpu: used for gpu, _, used, _ in self._marks_before}
        own = self._caps.high_water() if self._caps else []
        marks = [mark for mark in own if mark[2] > before.get(mark[0], 0)] + self.reported
        if not marks:
            return self.peak
        from .._core.sizing import HighWater, peak_of

        if with_caches:
            marks = [(gpu, pid, pool, pool) for gpu, pid, _, pool in marks]
        return peak_of(self._samples, [HighWater(*mark) for mark in marks])

    def glimpse(self, lease: Lease) -> None:
        """Take a cheap sample, for a job with no framework in this process to mark its spikes."""
        if not (self._caps and self._caps.running()):
            cards = (card for card in self._machine.cards if card.uuid in lease.parts)
            used = [reading and reading.used for reading in map(self._machine.gpus.read, cards)]
            if used != self._cards_used:
                self._cards_used = used
                self.read(lease)

    def _keep(self, readings: Collection[Reading]) -> None:
        """Keep a sample that may be the peak, unless another has as much for each process."""
        new = {
            (driver.bare(reading.card.uuid), process.pid): process.memory or 0
            for reading in readings
            for process in reading.processes
            if process.lease and reading.itemised
        }

        def covers(a: Mapping[tuple[str, int], int], b: Mapping[tuple[str, int], int]) -> bool:
            return all(a.get(process, 0) >= used for process, used in b.items())

        if new and not any(covers(old, new) for old in self._samples):
            kept = [new, *(old for old in self._samples if not covers(new, old))]
            self._samples = sorted(kept, key=lambda sample: -sum(sample.values()))[:100]

    def read(self, lease: Lease) -> Mapping[str, int | None]:
        """Measure the use on each of the lease's GPUs. It is None where NVML does not tell."""
        cards = [card for card in self._machine.cards if card.uuid in lease.parts]
        readings = filter(None, map(self._machine.gpus.read, cards))
        snapshot = Snapshot(tuple(attribute(reading, [lease]) for reading in readings), (lease,))
        self._keep(snapshot.readings)
        pid = lease.holder.pid if lease.holder else None
        if any(p.lease and p.pid != pid for r in snapshot.readings for p in r.processes):
            # A descendant may hold a lease of its own, which only the ledger knows.
            snapshot, _ = self._machine.glance(lease.parts)
        found = accounting.use_of(snapshot, lease)
        self._ever_unseen |= None in found.values()
        # That nothing was seen says little, if at times nothing could be seen.
        most = max(self.peak or 0, *(amount or 0 for amount in found.values()))
        self.peak = None if self._ever_unseen and not most else most
        if not lease.released and not self.overrun:
            self._note_overrun(lease, cards, found)
        return found

    def _note_overrun(self, lease: Lease, cards: list[Card], use: Mapping[str, int | None]) -> None:
        for card in cards:
            used, budget = use[card.uuid] or 0, lease.parts[card.uuid].budget
            if used > budget:
                self.overrun = (
                    f"This job uses {used // MiB} MiB on GPU {card.index}, which is over its "
                    f"budget of {budget // MiB} MiB."
                )


class Estimate:
    """This process's own idea of what it holds, and of what its frameworks may still take."""

    def __init__(self, machine: Machine, caps: Caps) -> None:
        self._machine = machine
        self._caps = caps
        #: The most that we can be holding from an earlier, larger budget, by UUID.
        self._ceiling: dict[str, int] = {}

    def held(self, uuids: Collection[str]) -> dict[str, int]:
        """Estimate what we hold on each GPU, for readers of the ledger that NVML does not tell."""
        running, held = self._caps.running(), {}
        for uuid, ordinal in _ordinals(uuids).items():
            if driver.has_context(ordinal):
                pools = sum(adapter.held(ordinal) for adapter in running)
                # With no framework to ask, it may be anything that the last budget allowed.
                held[uuid] = _CONTEXT + pools if running else self._lower_ceiling(uuid) or _CONTEXT
        return held

    def may_still_hold(self, lease: Lease) -> None:
        self._ceiling = {uuid: max(p.budget, p.held) for uuid, p in lease.parts.items()}

    def at_least(self, size: Size, granted: Mapping[Reading, int]) -> Size:
        """Raise *size* to what pools with a fixed limit may yet fill, and warn if that is more."""
        running, floor = self._caps.running(), 0
        budgets = {reading.card.uuid: budget for reading, budget in granted.items()}
        for uuid, ordinal in _ordinals(budgets).items():
            if fixed := sum(adapter.reach(ordinal) for adapter in running):
                floor = max(floor, min(budget_for(fixed), budgets[uuid]))
        asked = [size.nbytes or (size.share or 1) * reading.capacity for reading in granted]
        if not floor or size.whole or min(asked) >= floor:
            return size
        names = " and ".join(a.title for a in running if a.reach(0))
        console.warn(
            f"The budget stays at {show(floor)}, not {size}: the memory limit of {names} cannot "
            "change once it has started. Restart the process to make it smaller."
        )
        return Size(nbytes=floor)

    def _lower_ceiling(self, uuid: str) -> int:
        """Lower the ceiling to what is in use on the whole card, and return it."""
        for card in (card for card in self._machine.cards if card.uuid == uuid):
            if uuid in self._ceiling and (reading := self._machine.gpus.read(card)):
                self._ceiling[uuid] = min(self._ceiling[uuid], reading.used)
        return self._ceiling.get(uuid, 0)


def _ordinals(uuids: Collection[str]) -> dict[str, int]:
    seen = driver.visible()
    return {uuid: seen.index(driver.bare(uuid)) for uuid in uuids if driver.bare(uuid) in seen}
