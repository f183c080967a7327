"""Noticing, within a fraction of a second, that others have begun to work on a low job's GPU."""

import math
import time

from .._core import load
from .._core.model import Card, Process, Snapshot
from .._gpu.machine import Machine
from .._os import processes

#: Seconds between two looks, and how far back each asks for samples, which NVML delivers late.
_PERIOD, _WINDOW = 0.09, 0.5
#: A process is quiet once no look has shown work for this long. Single samples go missing.
_QUIET = 1.0
#: How long a hint counts as work, and for how long a process's hints are ignored after a false one.
_HINT, _DISTRUST = 1.5, 30


class _Neighbour:
    """One process. Beside a heavy job NVML may not sample it for seconds, but its CPU use tells.

    So when it wakes up, the low job is paused on that hint. With the GPU to itself, the process is
    then sampled if it really works.
    """

    def __init__(self, pid: int, now: float) -> None:
        self._pid = pid
        self._sampled_at = self._hinted_at = -math.inf
        self._cpu_seconds, self._cpu_read_at = processes.stat(pid).cpu_seconds, now
        self._was_resting = True

    def is_working(self, now: float, *, has_sample: bool) -> bool:
        if has_sample:
            self._sampled_at = now
        was_hint_false = self._sampled_at < self._hinted_at
        if self._has_woken(now) and not (was_hint_false and now < self._hinted_at + _DISTRUST):
            self._hinted_at = now
        return now < self._sampled_at + _QUIET or now < self._hinted_at + _HINT

    def _has_woken(self, now: float) -> bool:
        cpu_seconds = processes.stat(self._pid).cpu_seconds
        used, elapsed = cpu_seconds - self._cpu_seconds, now - self._cpu_read_at
        if elapsed < _PERIOD:  # The kernel counts in steps of 10 ms.
            return False
        self._cpu_seconds, self._cpu_read_at = cpu_seconds, now
        was_resting, self._was_resting = self._was_resting, used < elapsed / 3
        return was_resting and not self._was_resting


class CardWatch:
    """Looks at one card on behalf of all the low jobs that this process has started there."""

    def __init__(self, machine: Machine, card: Card) -> None:
        self._machine, self._card = machine, card
        self.snapshot = Snapshot(())
        #: The processes of normal leases, and those without a lease, that are working now.
        self.working: list[Process] = []
        self._neighbours: dict[int, _Neighbour] = {}
        self._pids: set[int] = set()
        self._looked_at = self._scanned_at = -math.inf

    def look(self) -> None:
        now = time.monotonic()
        if now < self._looked_at + _PERIOD:
            return
        self._looked_at, self.working = now, []
        reading = self._machine.gpus.read(self._card)
        if reading is None or not reading.itemised:
            return
        pids = {process.pid for process in reading.processes}
        if pids != self._pids or now > self._scanned_at + 0.5:
            self._pids, self._scanned_at = pids, now
            self.snapshot, _ = self._machine.glance([self._card.uuid])
        for attributed in self.snapshot.readings:
            if attributed.card.uuid == self._card.uuid:
                services = [p.pid for p in attributed.processes if p.kind == "service"]
                self._sample(load.rivals(self.snapshot, attributed), services, now)

    def _sample(self, rivals: list[Process], services: list[int], now: float) -> None:
        known = self._neighbours
        self._neighbours = {p.pid: known.get(p.pid) or _Neighbour(p.pid, now) for p in rivals}
        shares = self._machine.gpus.working(self._card, time.time() - _WINDOW) if rivals else None
        if shares is None:
            return
        # The work of a client of MPS is put down to its server.
        is_served = any(shares.get(pid) for pid in services)
        for process in rivals:
            has_sample = is_served or bool(shares.get(process.pid))
            if self._neighbours[process.pid].is_working(now, has_sample=has_sample):
                self.working.append(process)


_watches: dict[tuple[str, str], CardWatch] = {}


def watch_for(machine: Machine, card: Card) -> CardWatch:
    key = machine.ledger.location.path, card.uuid
    return _watches.setdefault(key, CardWatch(machine, card))
