"""A lease that a worker holds, as its launcher sees it."""

import math
import time
from contextlib import suppress

from .._core import accounting
from .._core.model import Lease, Snapshot
from .._gpu.machine import Machine
from .._store.jobs import LeaseFigures

#: Seconds between two samples.
_PERIOD = 1.0


class MachineView:
    """Looks at the machine on behalf of all the tasks of one executor."""

    def __init__(self) -> None:
        self._machine: Machine | None = None
        self._snapshot: Snapshot | None = None
        self._looked_at = -math.inf

    def machine_of(self, lease: Lease) -> Machine | None:
        """Returns None if a task's environment has put it on other GPUs, as by simulation."""
        with suppress(Exception):
            if self._machine is None or not lease.parts.keys() <= set(self._machine.uuids):
                self._machine = Machine()
            if lease.parts.keys() <= set(self._machine.uuids):
                return self._machine
        return None

    def use_of(self, machine: Machine, id: str) -> int | None:
        """Returns the most that this lease uses on any of its GPUs, if that is known."""
        if time.monotonic() > self._looked_at + 0.9 * _PERIOD:
            self._looked_at, self._snapshot = time.monotonic(), None
            with suppress(Exception):
                self._snapshot = machine.glance(machine.uuids)[0]
        snapshot = self._snapshot
        lease = next((e for e in snapshot.leases if e.id == id), None) if snapshot else None
        if snapshot is None or lease is None:
            return None
        amounts = accounting.use_of(snapshot, lease).values()
        return max((amount for amount in amounts if amount is not None), default=None)


class WorkerLease:
    """The `LeaseHandle` of a task."""

    entry = None

    def __init__(self, record: Lease, figures: LeaseFigures, view: MachineView) -> None:
        self.record, self._figures, self._view = record, figures, view
        self.machine = view.machine_of(record)

    def figures(self) -> LeaseFigures:
        return self._figures

    def take_final_figures(self, figures: LeaseFigures) -> None:
        """The worker's own are the better ones, since it can ask its frameworks."""
        self._figures = figures

    def measure(self, elapsed: float) -> float:
        """Samples its use here too, since a worker that crashes takes its own figures with it."""
        if self.machine is None or self.machine.simulated:
            return math.inf
        used = self._view.use_of(self.machine, self.record.id)
        if used is not None:
            self._figures = self._figures._replace(peak=max(used, self._figures.peak or 0))
        return _PERIOD

    def breach(self) -> None:
        """Returns None, since an executor has no strict mode."""
