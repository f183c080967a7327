"""The one owner of this process's state. CUDA's state belongs to the process, so ours does too."""

import enum
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from .. import _schedulers
from .._os import descriptors, threads
from ..errors import AcquireTimeoutError
from . import forks
from .lease import HeldLease
from .pin import NOTHING, Pin


class Phase(enum.Enum):
    #: There is no session, and the next one may go anywhere.
    FREE = enum.auto()
    #: A claim is under way.
    WAITING = enum.auto()
    ACTIVE = enum.auto()
    #: The session was released, but CUDA had started, so the process stays on its GPUs.
    BOUND = enum.auto()


class State(NamedTuple):
    phase: Phase
    session: Any = None
    #: The session's lease. Without a session, the record of the memory that is still held.
    lease: HeldLease | None = None
    #: The task under which it was granted, if a scheduler reuses this process for others.
    task: object = None


class Process:
    state: State
    _upkeep: threads.Periodic

    def __init__(self) -> None:
        self.pin = Pin()
        #: Whether this process was started to run one task of an `Executor`, or of Spark.
        self.is_worker = False
        #: The PID of the process that this one last handed a scheduler's task to.
        self.delegate: int | None = None
        self._start_afresh()
        forks.HOOK.serve(self)

    def enter(self, state: State) -> None:
        """Change the state. A thread runs for as long as there is a lease to look after."""
        if state.lease is not self.state.lease:
            self._upkeep.stop()
        self.state, self._busy_at = state, time.monotonic()
        if state.lease:
            self._upkeep.start()

    @contextmanager
    def exclusive(self, timeout: float | None) -> Iterator[float | None]:
        """Keep other threads out. Gives what is left of *timeout*."""
        start, lock = time.monotonic(), self.lock
        waited = not lock.acquire(blocking=False)
        # Even with no time to wait, let a thread finish that is only being granted its lease.
        patience = -1 if timeout is None else min(max(timeout, 2), threading.TIMEOUT_MAX)
        if waited and not lock.acquire(timeout=patience):
            raise AcquireTimeoutError("Another thread of this process is still waiting for a GPU.")
        try:
            yield max(0, timeout - (time.monotonic() - start)) if waited and timeout else timeout
        finally:
            lock.release()

    def release(self) -> None:
        """End the live session. Call it with `lock` held."""
        lease, task = self.state.lease, self.state.task
        try:
            self.enter(State(Phase.FREE))
            if lease and lease.machine.bound() is not None:
                # CUDA cannot be stopped, so the pin and the caps stay.
                self.pin.keep_without_lease()
                self.enter(State(Phase.BOUND, lease=lease.leftovers(), task=task))
            else:
                self.pin.revert(NOTHING)
        finally:
            if lease:
                lease.end()

    def release_if_task_ended(self) -> None:
        """A worker that outlives its task must not keep that task's lease."""
        # Whoever has the lock may be waiting for the upkeep thread to stop.
        if self.state.task is not None and self.lock.acquire(blocking=False):
            try:
                if self.state.phase is Phase.ACTIVE and self.state.task != _schedulers.task():
                    self.release()
            finally:
                self.lock.release()

    def before_fork(self) -> None:
        threads.before_fork()  # First, since a thread may need the next lock in order to stop.
        descriptors.before_fork()

    def after_fork(self, *, in_child: bool) -> None:
        descriptors.after_fork(in_child=in_child)
        threads.after_fork(in_child=in_child)
        if in_child:  # It has its parent's pin and caps, but not its session.
            self.pin.inherit()
            self._start_afresh()

    def _start_afresh(self) -> None:
        self.lock = threading.RLock()
        self.state = State(Phase.FREE)
        self._upkeep = threads.Periodic("gpusession", self._look_after_lease)

    def _look_after_lease(self) -> None:
        self.release_if_task_ended()
        state = self.state
        if state.lease:
            state.lease.upkeep()
        if state.lease and state.phase is Phase.BOUND and state.task is not None:
            from .reused_worker import exit_if_in_the_way

            if _schedulers.task() is not None:
                self._busy_at = time.monotonic()
            exit_if_in_the_way(state.lease, time.monotonic() - self._busy_at, self.delegate)


PROCESS = Process()
