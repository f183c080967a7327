"""This process's session, lease and pin. CUDA's state belongs to the process, so ours does too."""

import atexit
import enum
import math
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from .. import _schedulers
from .._caps import driver
from .._caps.import_hook import real_module
from .._gpu.machine import Machine
from .._os import descriptors, threads
from ..errors import AcquireTimeoutError, GpuSessionError
from . import forks
from .grant import Grant
from .lease import HeldLease
from .notice import ipython
from .pin import NOTHING, Earlier, Pin

if TYPE_CHECKING:
    from .session_log import SessionLog

T = TypeVar("T")


class Phase(enum.Enum):
    #: There is no session, and the next one may go anywhere.
    FREE = enum.auto()
    #: A claim is under way.
    WAITING = enum.auto()
    ACTIVE = enum.auto()
    #: The session was released, but CUDA had started, so the process stays on its GPUs.
    BOUND = enum.auto()


class State(NamedTuple):
    """All that changes when a session begins or ends. It is replaced in one step."""

    phase: Phase
    session: Any = None
    #: The session's lease. Without a session, the record of the memory that is still held.
    lease: HeldLease | None = None
    grant: Grant | None = None
    #: The task under which it was granted, if a scheduler reuses this process for others.
    task: object = None
    #: What a release goes back to if CUDA has not started under this session. A bound process
    #: can have a simulated session, which must leave its real state alone.
    beneath: "State | None" = None
    pin_beneath: Earlier = NOTHING


class Process:
    """Holds this process's session, pin and leases, and keeps them in agreement."""

    state: State
    _upkeep: threads.Periodic
    _sampler: threads.Periodic
    _hooked_worker_exit: bool
    #: Every lease that has not been ended yet.
    _leases: list[HeldLease]

    def __init__(self) -> None:
        self.pin = Pin()
        #: Whether this process was started to run one task of an `Executor`, or of Spark.
        self.is_worker = False
        #: The PID of the process that this one last handed a scheduler's task to.
        self.delegate: int | None = None
        self._start_afresh()
        forks.HOOK.serve(self)
        atexit.register(self._at_exit)

    def exclusively(self, work: Callable[[float], T], timeout: float = math.inf) -> T:
        """Do *work*, given what is left of *timeout*, with other threads kept out.

        Ctrl-C can come at any line, also in a clean-up. So whatever happens, the rest of the
        process is then made to agree with `state`; and twice, in case it comes during the first.
        """
        if _owns(self._lock):
            return work(timeout)
        start, failed = descriptors.mark(), True
        try:
            try:
                result = work(self._take_lock(timeout))
                failed = False
                return result
            finally:
                self._tidy_up(start, failed=failed)
        finally:
            self._tidy_up(start, failed=True)

    def unless_resizing(self, work: Callable[[float], object]) -> bool:
        """Like `exclusively`, but it returns False at once if another thread waits to grow."""
        while True:
            lease = self.state.lease
            if lease and lease.wait and not lease.cancelled:
                return False
            with suppress(_Busy):
                self.exclusively(work, -1)
                return True

    def new_lease(self, machine: Machine, label: str | None) -> HeldLease:
        """Make a lease, which is ended as soon as `exclusively` finds it outside the state."""
        self._leases.append(HeldLease(machine, self.pin.caps, label))
        return self._leases[-1]

    def enter(self, state: State) -> None:
        """Change the state. A thread runs for as long as there is a lease to look after."""
        if state.lease is not self.state.lease:
            self._upkeep.stop()
        self.state, self._busy_at = state, time.monotonic()
        if state.lease:
            self._upkeep.start()
        else:
            self._upkeep.stop()
        if state.grant and state.grant.claim.request.auto and state.grant.runtime.on_gpu:
            self._sampler.start()
        else:
            self._sampler.stop()
        if not self._hooked_worker_exit and (util := real_module("multiprocessing.util")):
            self._hooked_worker_exit = True  # Its workers end without running `atexit`.
            util.Finalize(None, self._at_exit, exitpriority=0)

    def release(self) -> None:
        """End the live session. Each step can be repeated, so Ctrl-C cannot leave it half done."""
        state = self.state
        try:
            self._leave(state)
        except BaseException:
            self._leave(state)
            raise

    @property
    def lease_id(self) -> str | None:
        """The id of the lease that this process holds, or of the record of what is left of it."""
        lease = self.state.lease
        return lease.record.id if lease else None

    def record_wait_given_up(self, asked_at: float, label: str | None, why: BaseException) -> None:
        with suppress(ImportError):  # As after a process has changed its user.
            self._session_log().gave_up(asked_at, label, why)

    def keep_off_the_driver(self, gpus: list[str] | None) -> None:
        """Keep every thread of ours from calling CUDA, until this is called with None."""
        driver.parked = gpus
        self._upkeep.stop()  # This waits for a round that is under way.
        self._sampler.stop()
        self.enter(self.state)

    def release_if_task_ended(self) -> None:
        """Release the lease of a scheduler's task that this worker has outlived."""
        if self.state.grant and self.state.task not in (None, _schedulers.task()):
            self.release()

    def before_fork(self) -> None:
        threads.GUARD.acquire()
        try:
            threads.pause_all()  # First, since a thread may need the next lock in order to stop.
        finally:
            descriptors.LOCK.acquire()

    def after_fork(self, *, in_child: bool) -> None:
        try:
            if in_child:  # It has its parent's pin and caps, but not its session.
                descriptors.drop_inherited()
                threads.forget_inherited()
                self.pin.inherit()
                if self.state.grant:
                    self.state.grant.stop_exit_watch()
                self._start_afresh()
            threads.resume_all()
        finally:
            forks.release_if_held(descriptors.LOCK)
            forks.release_if_held(threads.GUARD)

    def _start_afresh(self) -> None:
        self._lock, self._leases = threading.RLock(), []
        self.state = State(Phase.FREE)
        self._log: SessionLog | None = None
        self._hooked_worker_exit = False
        self._upkeep = threads.Periodic("gpusession", self._look_after_lease)
        self._sampler = threads.Periodic("gpusession-peak", self._sample, period=0.05)

    def _take_lock(self, timeout: float) -> float:
        """Take the process's lock, and return what is left of *timeout*.

        A negative *timeout* is for callers that have something else to look at meanwhile.
        """
        if self._lock.acquire(blocking=False):
            return timeout
        # Even with no time to wait, let a thread finish that is only being granted its lease.
        start, lock_timeout = time.monotonic(), 0.02 if timeout < 0 else max(timeout, 2)
        if not self._lock.acquire(timeout=min(lock_timeout, threading.TIMEOUT_MAX)):
            if timeout < 0:
                raise _Busy
            raise AcquireTimeoutError("Another thread of this process is still waiting for a GPU.")
        return max(0, timeout - (time.monotonic() - start))

    def _tidy_up(self, start: int, *, failed: bool) -> None:
        """End the leases, descriptors and locks that are no part of the state."""
        if not _owns(self._lock):
            return
        for lock in (descriptors.LOCK, threads.GUARD):
            while _owns(lock):
                lock.release()
        state = self.state
        kept = [s.lease for s in (state, state.beneath) if s and s.lease]
        for lease in list(self._leases):
            lease.stop_waiting()
            if lease not in kept:
                lease.end()
                self._leases.remove(lease)
        if failed:
            self.enter(state)
            with suppress(Exception):  # The error that brought us here is the one to show.
                if state.grant:
                    state.grant.recover()
            in_use = [fd for lease in kept for fd in lease.descriptors]
            descriptors.close_since(start, [*in_use, *self.pin.descriptors])
        self._lock.release()

    def _leave(self, state: State) -> None:
        self._upkeep.stop()
        lease = state.lease
        if lease and lease.machine.bound() is not None:
            with suppress(GpuSessionError):
                lease.meter.read(lease.record)  # A last sample for its peak.
            self.pin.keep_without_lease()  # CUDA cannot be stopped, so the pin and the caps stay.
            leftovers = self.new_lease(lease.machine, lease.holder.label)
            leftovers.follow(lease)
            self.enter(State(Phase.BOUND, lease=leftovers, task=state.task))
        else:
            self.pin.revert(state.pin_beneath)
            self.enter(state.beneath or State(Phase.FREE))
        if state.grant and state.grant.claim.request.auto:
            self._record_end(state.grant, state.grant.error)  # Waiters are sized by it.
        if lease:
            lease.end()
        if state.grant:
            self._record_end(state.grant, state.grant.error)

    def _session_log(self) -> "SessionLog":
        from .session_log import SessionLog

        self._log = self._log or SessionLog()
        return self._log

    def _record_end(self, grant: Grant, error: BaseException | None) -> None:
        if grant.is_recorded and grant.lease:
            with suppress(ImportError):  # As after a process has changed its user.
                self._session_log().ended(grant, grant.lease, error)
        grant.is_recorded, grant.error = False, None
        grant.stop_exit_watch()

    def _at_exit(self) -> None:
        """Record the session's end. Its lease lasts as long as the process, like its memory."""
        if (grant := self.state.grant) and grant.is_recorded and grant.lease:
            self._upkeep.stop()
            with suppress(GpuSessionError):
                grant.lease.meter.read(grant.lease.record)
            grant.is_ended_by_exit = True
            self._record_end(grant, _uncaught_error())
            self._upkeep.start()  # The program's own exit handlers may take long.
        if self._log:
            self._log.flush()

    def _settle(self, timeout: float) -> None:
        """Release or shrink the session, where a thread could not wait to do so itself."""
        self.release_if_task_ended()
        if (grant := self.state.grant) and driver.parked is None:
            if grant.nesting.is_over:
                self.release()
            else:
                grant.give_back()

    def _sample(self) -> None:
        if lease := self.state.lease:
            lease.meter.glimpse(lease.record)

    def _look_after_lease(self) -> None:
        with suppress(_Busy):  # Whoever has the lock may be waiting for this thread to stop.
            self.exclusively(self._settle, -1)
        state = self.state
        for lease in [s.lease for s in (state.beneath, state) if s and s.lease]:
            lease.upkeep()
        if state.grant and state.grant.is_recorded and state.lease:
            with suppress(ImportError):
                self._session_log().keep_up(state.grant, state.lease)
        if state.lease and state.phase is Phase.BOUND and state.task is not None:
            from .reused_worker import exit_if_in_the_way

            if _schedulers.task() is not None:
                self._busy_at = time.monotonic()
            exit_if_in_the_way(state.lease, time.monotonic() - self._busy_at, self.delegate)


class _Busy(Exception):
    """Another thread has the process's lock."""


def _uncaught_error() -> BaseException | None:
    """Return the error that is ending the program, if one is.

    An interactive Python keeps its last error in the same place, however long ago that was.
    """
    interactive = hasattr(sys, "ps1") or ipython() is not None
    return None if interactive else getattr(sys, "last_value", None)


def _owns(lock: Any) -> bool:
    return bool(lock._is_owned())


PROCESS = Process()
