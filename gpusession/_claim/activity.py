"""Whether a lease's processes do any work on the GPU, and what its holder hears if they do not."""

import math
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from .._caps import console
from .._core import accounting, queue
from .._core.durations import parse_duration, show_duration
from .._core.model import Card, Lease, Load, Process
from .._core.sizes import show
from .._gpu.attribution import attribute
from .._gpu.machine import Machine
from .._os import processes
from .notice import ipython

if TYPE_CHECKING:
    from .._core.load import LoadMeter

IDLE_VARIABLE = "GPUSESSION_IDLE"
_DEFAULT_IDLE = 10 * 60
#: The share of a core that a resting process may use, as for the thread that watches its lease.
_RESTING = 0.02
#: Seconds for which a sample of work counts, since single ones go missing; and how late one can be.
_STILL_WORKING, _LATE = 2.5, 0.3
#: With more processes than this on its card, a lease is sampled less often than once a second.
_CROWD = 16


class _Sample:
    """One look at a lease's work on one card."""

    def __init__(self, own: list[Process], share: float, is_alone: bool, is_listed: bool) -> None:
        self.own, self.share = own, share
        #: Whether no other process has worked, and whether NVML has sampled ours, even at 0%.
        self.is_alone, self.is_listed = is_alone, is_listed


class Activity:
    """Samples a lease's work, learns its load, and tells the holder once when it is idle."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        limit = parse_duration(IDLE_VARIABLE, os.environ.get(IDLE_VARIABLE) or _DEFAULT_IDLE)
        self._longest_period = min(limit / 20, 3)
        #: It allows for the time until the next sample, so that a busy lease never looks idle.
        self.idle_after = limit + self._longest_period + 2 if limit < 2**32 else None
        self.start()
        #: The load that its job has had before, or else has had with other arguments.
        self.expected: Load | None = None
        self.guessed: Load | None = None
        self._period = 0.0
        self._memory: object = None
        self._cpu_seconds = self._cpu_excess = 0.0
        self._told = self._message_waits = False
        #: Whether it is working now. None if it is not on the GPU yet, or that cannot be measured.
        self.working: bool | None = None
        self._seen_working = -math.inf
        self._meter: LoadMeter | None = None

    def start(self) -> None:
        """Count from now, so that time in line is not taken for idleness."""
        self._sampled = self.last_work = time.time()

    def measured_load(self) -> Load | None:
        return self._meter.load() if self._meter else None

    def published_load(self) -> Load | None:
        if self._meter is None:
            return self.expected
        return self._meter.combined_with(self.expected, self.guessed)

    def may_be_working(self, lease: Lease) -> bool:
        """Take a sample if one is due, and return whether it shows work or cannot rule it out."""
        now = time.time()
        if 0 <= now - self._sampled < self._period:
            return False
        since, self._sampled = self._sampled, now
        if self._has_worked(lease, since, now):
            self.last_work, self._told = now, False
            return True
        is_idle = self.idle_after is not None and now - self.last_work > self.idle_after
        if is_idle and not self._told and not self._message_waits:
            self._told = self._message_waits = True
            _at_next_cell(lambda: self._tell(lease.id))
        return False

    def _has_worked(self, lease: Lease, since: float, now: float) -> bool:
        cards = [card for card in self._machine.cards if card.uuid in lease.parts]
        samples = [sample for card in cards if (sample := self._sample(card, lease, since))]
        if len(samples) < len(cards):
            self.working = None
            return True
        own = [process for sample in samples for process in sample.own]
        share = max(sample.share for sample in samples)
        is_alone = all(sample.is_alone for sample in samples)
        self._add_to_load(min(now - since, 5), share, is_alone=is_alone or not own)
        # NVML rounds light work down to nothing, and beside a busy neighbour it takes no sample.
        uses_cpu = self._uses_cpu({process.pid for process in own}, since)
        if share or (uses_cpu and not is_alone):
            self._seen_working = now
        if own or self.working is not None:
            self.working = now - self._seen_working < _STILL_WORKING
        may_be_hidden = not is_alone or any(sample.is_listed for sample in samples)
        # A process that came and went between two samples is known only by its changes of memory.
        has_changed, self._memory = self._memory not in (None, own), own
        return bool(share) or (uses_cpu and may_be_hidden) or has_changed

    def _sample(self, card: Card, lease: Lease, since: float) -> _Sample | None:
        reading = self._machine.gpus.read(card)
        if reading is None or not reading.itemised:
            return None
        # A sample takes the driver 3 ms, and each lease on a crowded card takes its own.
        self._period = self._longest_period if len(reading.processes) > _CROWD else 0
        # Samples are stamped when they are taken, a little before they can be read.
        shares = self._machine.gpus.working(card, since - _LATE)
        if shares is None:
            return None
        found = attribute(reading, [lease]).processes
        own = [process for process in found if process.lease]
        # The work of a client of MPS is put down to its server, along with the other clients'.
        servers = [process for process in found if process.kind == "service"] if own else []
        pids = {process.pid for process in own}
        share = sum(shares.get(process.pid, 0) for process in [*own, *servers])
        ignored = pids | {process.pid for process in found if process.kind == "display"}
        is_alone = not any(shares[pid] for pid in shares.keys() - ignored)
        return _Sample(own, min(1, share), is_alone, not pids.isdisjoint(shares))

    def _add_to_load(self, seconds: float, share: float, *, is_alone: bool) -> None:
        if self._meter is None:
            from .._core.load import LoadMeter  # A claim has no need of it before its grant.

            self._meter = LoadMeter()
        self._meter.add(max(0, seconds), share, is_alone=is_alone)

    def _uses_cpu(self, pids: set[int], since: float) -> bool:
        """Whether these processes have used more CPU time than resting ones do.

        The kernel counts in steps of 10 ms, so what is left over is carried to the next look.
        """
        total = sum(processes.stat(pid).cpu_seconds for pid in pids)
        excess = total - self._cpu_seconds - _RESTING * (time.time() - since) + self._cpu_excess
        self._cpu_seconds, self._cpu_excess = total, max(0, excess) if excess < 0.03 else 0
        return excess >= 0.03

    def _tell(self, lease_id: str) -> None:
        """Tell the holder that its lease is idle, and whom it keeps waiting."""
        from .._core import reasons

        self._message_waits = False
        if not self._told:  # It has worked again since.
            return
        snapshot, _ = self._machine.glance(self._machine.uuids)
        for lease in (lease for lease in snapshot.leases if lease.id == lease_id):
            if lease.paused_for:  # It would work if it could.
                self.last_work, self._told = time.time(), False
                return
            kept_out = queue.kept_out_by(lease_id, snapshot.waiters, accounting.rooms(snapshot))
            names = ", ".join(reasons.who(waiter.holder) for waiter in kept_out[:4])
            indices = ",".join(str(c.index) for c in self._machine.cards if c.uuid in lease.parts)
            budget = show(min(part.budget for part in lease.parts.values()))
            keeps_waiting = f", and keeps {names} waiting" if names else ""
            console.say(
                f"your lease of {budget} on GPU {indices} has been idle for "
                f"{show_duration(time.time() - self.last_work)}{keeps_waiting}. "
                "If you are done with it, release it or end this process."
            )


def _at_next_cell(action: Callable[[], None]) -> None:
    """Call *action* now, or in a notebook when the next cell starts.

    What a notebook's thread prints now would land under some old cell, and go unread.
    """
    shell = ipython()
    if shell is None:
        action()
        return

    def once(info: object) -> None:
        shell.events.unregister("pre_run_cell", once)
        action()

    shell.events.register("pre_run_cell", once)
