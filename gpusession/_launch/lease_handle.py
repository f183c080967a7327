"""What a launcher may do with the lease of a job."""

import math
from contextlib import suppress
from typing import Protocol

from .._claim import endings
from .._claim.caller import Caller
from .._claim.process import PROCESS
from .._core.lifecycle import Ending
from .._core.model import Lease
from .._core.request import Request
from .._gpu.machine import Machine
from .._ledger.entry import Entry
from .._session import open_grant
from .._store.jobs import LeaseFigures
from .._store.memory_samples import MemorySample
from ..errors import GpuSessionError
from .reports import Reports
from .summary import describe_use


class LeaseHandle(Protocol):
    """All that an `Attempt` needs of a lease, whichever process holds it."""

    @property
    def record(self) -> Lease: ...

    @property
    def machine(self) -> Machine | None:
        """None if the launcher cannot see the lease's GPUs."""

    @property
    def entry(self) -> Entry[Lease] | None:
        """None if another process holds the lease."""

    def figures(self) -> LeaseFigures: ...

    def measure(self, elapsed: float) -> float:
        """Samples the job's use of memory, and returns the seconds until the next sample is due."""

    def breach(self) -> str | None:
        """Says how the job has left its budget or its GPU, if it has."""


class OwnLease:
    """A lease that this process holds for a job. The constructor blocks until it is granted."""

    def __init__(self, request: Request, caller: Caller) -> None:
        self._session, self._grant = open_grant(request, caller)
        assert self._grant.lease is not None
        self._lease = self._grant.lease

    @property
    def record(self) -> Lease:
        return self._lease.record

    @property
    def machine(self) -> Machine:
        return self._lease.machine

    @property
    def entry(self) -> Entry[Lease] | None:
        return self._lease.entry

    @property
    def descriptors(self) -> list[int]:
        """A process that inherits these keeps the lease alive, even if this one is killed."""
        return [*self._lease.descriptors, *PROCESS.pin.descriptors]

    @property
    def budget_to_exceed(self) -> int | None:
        """Its budget, if ``mem="auto"`` has chosen that and has more to give."""
        return self._lease.budget if self._grant.could_have_more else None

    def figures(self) -> LeaseFigures:
        return endings.figures_of(self._lease)

    def measure(self, elapsed: float) -> float:
        # A short job must not slip between two samples, and a long one must not pay for many.
        if elapsed > 50:  # From here on, the sample that the lease's upkeep takes is enough.
            return math.inf
        with suppress(GpuSessionError):
            self._lease.meter.read(self.record)
            if elapsed < 10:
                self._lease.watchdog.look(self.record)
        return 0.02 + elapsed / 50

    def measure_now(self) -> None:
        self._lease.meter.read(self.record)

    def breach(self) -> str | None:
        return self._lease.meter.overrun or self._lease.watchdog.strayed

    def why_use_is_unknown(self) -> str | None:
        usage = self._session.usage()
        if self._session.simulated or usage.current is not None:
            return None
        return usage.note

    def hand_to(self, pid: int) -> None:
        """Names the process that has inherited `descriptors` as the holder."""
        with suppress(GpuSessionError):  # Our own PID serves for as long as we live.
            self._lease.hand_to(pid)

    def add_reported_peaks(self, reports: Reports) -> None:
        self._lease.meter.reported = reports.marks()

    def ran_out_of_memory(self, error: str) -> bool:
        return endings.ran_out_of_memory(error, self._grant)

    def ending_of(self, error: BaseException | None) -> Ending:
        return endings.ending_of(error, self._grant)

    def memory_sample(self, ending: Ending, reports: Reports) -> MemorySample | None:
        return endings.memory_sample(self._grant, ending, reports.largest_part())

    def describe_use(self, *, failed: bool, out_of_memory: bool) -> str:
        return describe_use(self._session, self._grant, failed=failed, out_of_memory=out_of_memory)

    def end_with_process(self) -> None:
        """Ends the lease of a process that has ended, whatever that has left running."""
        self._lease.end_with_process()

    def release(self) -> None:
        """Ends the lease, and takes this process's pin and caps back."""
        self._session.release()
