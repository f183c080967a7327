"""Pausing a low job while others work on its GPU. Its CUDA calls wait, and its memory stays.

A lock outlives whoever has asked for it, so three parties see to it that no job stays locked. The
launcher unlocks it, and does so too if its tracer dies. The tracer unlocks it if the launcher dies.
If both die, `orphans.unpause` does, in the queue's runner or in the owner's next command.
"""

import math
import threading
import time
from contextlib import suppress

from .._caps import console
from .._core import load
from .._core.model import Lease
from .._os.descriptors import Descriptor
from .._os.process_tree import GRACE, start_time
from .._store.folder import StoreError
from .._store.recorder import Recorder
from ..errors import GpuSessionError
from . import checks, driver, neighbours, orders
from .lease import ParkableLease
from .orders import Order
from .tracer import CannotPark, Tracer

#: What a launcher has said already. A sweep of a thousand tasks says it once.
_told: set[str] = set()


class Pauser:
    """Call `tick` ten times a second. It does not wait for the driver, which may take seconds."""

    def __init__(self, lease: ParkableLease, recorder: Recorder, name: str) -> None:
        self._lease, self._recorder, self._name = lease, recorder, name
        self._watch = neighbours.watch_for(lease.machine, lease.card)
        self._tracer: Tracer | None = None
        self._is_awaiting_answer = False
        #: The processes that are locked, or are being locked.
        self._locked: set[int] = set()
        self._in_charge: Descriptor | None = None
        self._paused_at: float | None = None
        self._paused_before = 0.0
        self._runs_until = 0.0
        self._had_the_ledger = False
        self._mutex = threading.RLock()  # The thread that parks a job first resumes it.

    @property
    def paused_seconds(self) -> float:
        since = self._paused_at
        return self._paused_before + (time.monotonic() - since if since else 0)

    @property
    def is_paused(self) -> bool:
        return self._paused_at is not None

    def tick(self, *, can_be_parked: bool) -> None:
        with self._mutex:
            try:
                self._hear_from_tracer(wait=False)
                if self._is_awaiting_answer or time.monotonic() < self._runs_until:
                    return
                if self.is_paused and self._take_order_to_run():
                    self.let_run(GRACE)
                elif self.is_paused and self._holds_up_claims():
                    self.let_run(0.5)
                elif whom := self._pause_for(can_be_parked=can_be_parked):
                    self._pause(whom)
                else:
                    self.let_run(0)
            except CannotPark as refusal:
                self.let_run(math.inf if refusal.lasting else 1)
                if refusal.lasting:
                    self._tell(f"cannot be paused, since {refusal}")
            except GpuSessionError:  # Without the ledger nothing is known, so the job runs.
                self.let_run(1)

    def let_run(self, seconds: float) -> None:
        """Unlocks the job before it returns, and keeps it from being paused for so long."""
        with self._mutex:
            self._runs_until = max(self._runs_until, time.monotonic() + seconds)
            if not self.is_paused:
                return
            self._unlock()
            self._paused_before, self._paused_at = self.paused_seconds, None
            self._lease.show_pause(None)
            self._recorder.unpause()
            if self._in_charge:
                self._in_charge.close()

    def close(self) -> None:
        with self._mutex:
            self.let_run(math.inf)
            if self._tracer:
                self._tracer.close()
                self._tracer = None

    def _pause_for(self, *, can_be_parked: bool) -> str | None:
        self._watch.look()
        snapshot, own = self._watch.snapshot, self._own_lease()
        whom = load.pause_for(snapshot, own, self._watch.working) if own else None
        if own and whom and not can_be_parked and load.is_in_a_waiters_way(snapshot, own):
            self._tell("is not paused, since a waiter needs its room and it cannot be parked")
            return None
        return whom

    def _own_lease(self) -> Lease | None:
        return next(iter(self._lease.with_parts(self._watch.snapshot.leases)), None)

    def _take_order_to_run(self) -> bool:
        """Returns whether `cancel` is about to signal the job, or a job that runs inside it."""
        folder, token = self._recorder.folder, self._recorder.token_name
        if token and orders.read(folder, token) is Order.RESUME:
            orders.withdraw(folder, token, Order.RESUME)
            return True
        return False

    def _holds_up_claims(self) -> bool:
        """A locked process hangs in its calls to NVML, which it makes under the ledger's lock."""
        had_it = self._had_the_ledger
        self._had_the_ledger = self._lease.machine.ledger.is_locked_by(self._locked)
        return had_it and self._had_the_ledger

    def _pause(self, whom: str) -> None:
        """Locks those of its processes on the GPU that are not locked yet."""
        users = list(self._lease.users(self._watch.snapshot))
        if new := [pid for pid in users if pid not in self._locked]:
            checks.check_pause(users)
            self._tracer = self._tracer or Tracer()
            if not self._record(whom, [*self._locked, *new]):
                self.let_run(math.inf)  # It has been cancelled.
                return
            self._locked.update(new)
            self._tracer.begin("lock", new)
            self._is_awaiting_answer = True
        if self.is_paused:
            self._lease.show_pause(whom)

    def _record(self, whom: str, pids: list[int]) -> bool:
        """Records the pause before it begins, so that others can undo it if we are killed."""
        recorder = self._recorder
        if not self.is_paused:
            self._paused_at = time.monotonic()
            try:
                token = recorder.token_name
                self._in_charge = orders.take_charge(recorder.folder, token) if token else None
            except StoreError:
                self._in_charge = None
        return recorder.pause(whom, [(pid, start_time(pid)) for pid in pids])

    def _hear_from_tracer(self, *, wait: bool) -> None:
        tracer = self._tracer
        if tracer and self._is_awaiting_answer and (wait or tracer.has_answered):
            self._is_awaiting_answer = False
            tracer.finish()
        elif tracer and self.is_paused and not tracer.is_alive:
            raise CannotPark("the process that was to hold it has ended")

    def _unlock(self) -> None:
        with suppress(CannotPark):  # Whatever was locked until then is unlocked below.
            self._hear_from_tracer(wait=True)
        try:
            if self._tracer:
                self._tracer.call("let_go")
        except CannotPark:
            assert self._tracer is not None
            self._tracer.close()
            self._tracer = None
            driver.unlock_all(self._locked)
        self._locked.clear()

    def _tell(self, what: str) -> None:
        self._recorder.set_note(f"It {what}.")
        if what not in _told:
            _told.add(what)
            console.say(f"{self._name} {what}. It runs on, and slows its neighbours.")
