"""One lease's way out of its GPU and back. Jobs and notebooks differ only in when they take it."""

import enum
import math
import os
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from .._claim.caller import Caller
from .._claim.notice import Notice
from .._core import reasons
from .._core.model import Offer, Snapshot
from .._core.sizes import MiB
from .._os import processes
from .._os.native import Folder
from ..errors import AcquireTimeoutError, GpuSessionError
from . import checks
from .lease import ParkableLease, WaiterWatch
from .tracer import CannotPark, Tracer

#: Seconds for which a low job's room must be free before it comes back, so that a burst of short
#: jobs costs it a single park.
QUIET = 5.0
#: A restore may need a little more than NVML had put down to the process.
_SPARE = 128 * MiB
_WAITERS = WaiterWatch()


class ReturnMode(enum.Enum):
    """How a parked lease asks for its room."""

    FIRST = "ahead of all waiters"
    LOW = "behind normal waiters, once the room has been free for a while"
    IF_FREE = "only if nobody has the room or waits for it"


class Checkpoint(NamedTuple):
    """What has left the GPU. This is all that another process needs to bring it back."""

    pids: list[int]
    nbytes: int
    #: What must be free for its restore.
    needed: int


class Parker:
    """Parks one lease and brings it back. A subclass says when, by overriding the first methods.

    Call `tick` several times a second. A thread of its own does all that takes long.
    """

    def __init__(self, lease: ParkableLease) -> None:
        self.lease = lease
        self.checkpoint: Checkpoint | None = None
        self.tracer: Tracer | None = None
        self._thread: threading.Thread | None = None
        self._leaving: Offer | None = None
        self._current_mode: ReturnMode | None = None
        self._offering = threading.Lock()
        #: Whether it has kept its room, since it was wanted back as its memory left.
        self._has_kept_room = False
        self._refusals, self._next_try = 0, 0.0
        self._has_shown_an_error = False
        self.is_closed = False

    def readiness(self) -> str | None:
        """Returns when it may be parked for a waiter: "now", "later", or None for never."""
        raise NotImplementedError

    def is_ordered(self) -> bool:
        """Returns whether its owner wants it parked, whether or not anyone waits."""
        return False

    def return_mode(self) -> ReturnMode | None:
        """Returns how it asks for its room back, or None if it is to stay parked."""
        raise NotImplementedError

    def members(self) -> list[int]:
        """Returns the processes to hold still, the oldest first."""
        return []

    def free_caches(self) -> None:
        """Called first, so that unused memory is neither moved nor counted against the RAM."""

    def begin(self, users: list[int]) -> None:
        """Called before anything is touched, with its processes on the GPU. It may refuse."""

    def before_lock(self) -> None:
        """Called once `checkpoint` and `tracer` are set, before the tracer acts. It may refuse."""

    def commit(self, why: str) -> None:
        """Called once its processes are held, and before their memory moves. It may refuse."""

    def found_no_room(self) -> None:
        """Called after a vain try with `ReturnMode.IF_FREE`."""

    def end(self, refusal: CannotPark | None, *, is_lost: bool) -> None:
        """Called when it runs again or was never stopped, or *is_lost* since its restore failed."""

    def notice(self) -> Notice:
        return Notice(silent=True)

    @property
    def is_away(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def has_refused(self) -> bool:
        """Whether its latest try to park has failed."""
        return self._refusals > 0

    def tick(self) -> None:
        self.lease.keep_listed(is_held=self.is_away)
        if self.is_away and (
            self.return_mode() != self._current_mode or self._has_lost_its_tracer()
        ):
            self.lease.stop_waiting()
        is_ready = not self.is_away and not self.is_closed and time.monotonic() >= self._next_try
        when = self.readiness() if is_ready else None
        if self._offering.acquire(blocking=False):
            try:
                with suppress(GpuSessionError):  # Someone is stuck in the ledger's lock.
                    self.lease.offer(self._leaving or (Offer(when) if when else None))
            finally:
                self._offering.release()
        if self.is_away or self.is_closed:
            return
        snapshot = _WAITERS.snapshot(self.lease.machine) if when == "now" else None
        if self.is_ordered() or (snapshot and self.lease.wanted_by(snapshot)):
            self._thread = threading.Thread(
                target=self._run, name="gpusession-parking", daemon=True
            )
            with suppress(RuntimeError):  # The interpreter is shutting down.
                self._thread.start()

    def close(self) -> None:
        """Stops for good, since the job or its lease has ended."""
        self.is_closed = True
        while self._thread and self.is_away:
            self.lease.stop_waiting()
            self._thread.join(0.05)
        self.lease.close()

    def come_back(self) -> CannotPark | None:
        """Restores it once it is wanted back and has room. Returns the reason if that fails."""
        while not self.is_closed:
            try:
                if self._has_lost_its_tracer():
                    self._take_over()
                self._current_mode = mode = self.return_mode()
                if mode is None and self._has_kept_room:
                    self.lease.give_up()
                self._has_kept_room = False
                if mode is None:
                    time.sleep(0.05)
                elif self._regain(mode):
                    return self._restore()
            except AcquireTimeoutError:
                self.found_no_room()
            except Exception as error:  # Nobody else would bring it back, so it tries again.
                self._show_if_unforeseen(error)
                time.sleep(0.05 if self.return_mode() != self._current_mode else 0.5)
        return None

    def _run(self) -> None:
        refusal = failure = None
        try:
            self._leave()
        except Exception as error:  # Whatever it is, the job must not be left locked.
            refusal = error if isinstance(error, CannotPark) else CannotPark(str(error).rstrip("."))
        self._leaving = None
        if self.checkpoint:
            failure = self._undo() if refusal else self.come_back()
        if self.tracer and not failure:
            self.tracer.close()
        self._refusals = self._refusals + 1 if refusal else 0
        if refusal:
            pause = math.inf if refusal.lasting else min(2**self._refusals, 60)
            self._next_try = time.monotonic() + pause
        self.end(failure or refusal, is_lost=failure is not None)
        if self.tracer and failure:  # It holds the job until that has been killed.
            self.tracer.close()
        self.checkpoint = None

    def _leave(self) -> None:
        self.free_caches()
        with self._offering:
            decided = self.lease.machine.ledger.locked(self._decide, time.monotonic())
        if decided is None:
            return
        why, checkpoint = decided
        self.begin(checkpoint.pids)
        checks.check_processes(checkpoint.pids)
        self.tracer, self.checkpoint = Tracer(), checkpoint
        self.before_lock()
        self.tracer.call("lock", checkpoint.pids)
        self._hold_all(self.tracer)
        self.checkpoint = self._check_held(checkpoint)
        self.commit(why)
        self.tracer.call("checkpoint")
        self._has_kept_room = self.return_mode() is ReturnMode.FIRST
        if not self._has_kept_room:
            self.lease.give_up()

    def _decide(self, folder: Folder) -> tuple[str, Checkpoint] | None:
        """Returns why it is to be parked and what will move, or None if it is to stay.

        The ledger's lock is held, so that no two park for one waiter or count on the same RAM.
        """
        snapshot, _ = self.lease.machine.survey(folder, [self.lease.card.uuid])
        waiter = None if self.is_ordered() else self.lease.wanted_by(snapshot)
        if not waiter and not self.is_ordered():
            return None
        if not self.lease.with_parts(snapshot.leases):
            raise CannotPark("it has given up the lease that it started with", lasting=True)
        if not all(r.itemised for r in snapshot.readings if r.card.uuid == self.lease.card.uuid):
            raise CannotPark(checks.UNATTRIBUTED)
        users = self.lease.users(snapshot)
        self._check_ram(users, snapshot)
        self._leaving = Offer("leaving", sum(users.values()))
        self.lease.offer(self._leaving, folder)
        why = f"to make room for {reasons.who(waiter)}" if waiter else "as you asked"
        return why, Checkpoint(list(users), sum(users.values()), 0)

    def _hold_all(self, tracer: Tracer) -> None:
        """Holds all its processes still, since any of them could start to use the GPU."""
        held: list[int] = []
        while new := [pid for pid in self.members() if pid not in held]:
            held += new
            tracer.call("hold", new, _session())

    def _check_held(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns what has to move, now that this cannot change any more."""
        machine = self.lease.machine
        try:
            snapshot, _ = machine.ledger.locked(
                lambda folder: machine.survey(folder, [self.lease.card.uuid]), time.monotonic()
            )
        except AcquireTimeoutError:
            raise CannotPark("it was caught inside the ledger's lock", by_chance=True) from None
        users = self.lease.users(snapshot)
        readings = {reading.card.uuid: reading for reading in snapshot.readings}
        reading = readings.get(self.lease.card.uuid)
        if users.keys() != set(checkpoint.pids) or reading is None or not reading.itemised:
            raise CannotPark("its processes on the GPU were changing", by_chance=True)
        checks.check_sharing(checkpoint.pids)
        nbytes = sum(users.values())
        if nbytes > checkpoint.nbytes:
            self._check_ram(users, snapshot)
        self._leaving = Offer("leaving", nbytes)
        spare = min(_SPARE, reading.capacity - reading.used) if nbytes else 0
        return Checkpoint(checkpoint.pids, nbytes, nbytes + spare)

    def _check_ram(self, users: dict[int, int], snapshot: Snapshot) -> None:
        others = sum(e.offer.moving for e in snapshot.leases if e.offer and e.id != self.lease.id)
        for pid in users:
            checks.check_ram(pid, sum(users.values()), others)

    def _undo(self) -> CannotPark | None:
        """Restores it after a refusal. It has kept its room, but some memory may have left."""
        while not self.is_closed:
            try:
                if self._has_lost_its_tracer():
                    self._take_over()
                if self._is_really_free():
                    return self._restore()
            except Exception as error:
                self._show_if_unforeseen(error)
            time.sleep(0.2)
        return None

    def _show_if_unforeseen(self, error: Exception) -> None:
        """Shows only the first, since the same may come at every try."""
        is_foreseen = isinstance(error, (GpuSessionError, CannotPark, OSError))
        if not is_foreseen and not self._has_shown_an_error:
            self._has_shown_an_error = True
            with suppress(OSError):  # The disk of its log may be full.
                traceback.print_exception(error)

    def _regain(self, mode: ReturnMode) -> bool:
        assert self.checkpoint is not None
        caller = Caller(self.notice() if mode is ReturnMode.FIRST else Notice(silent=True))
        caller.quiet = QUIET if mode is ReturnMode.LOW else 0
        timeout = 0 if mode is ReturnMode.IF_FREE else math.inf
        low = mode is ReturnMode.LOW
        self.lease.regain(
            self.checkpoint.nbytes, caller, timeout, low=low, first=mode is not ReturnMode.IF_FREE
        )
        if _holds_soon(self._is_really_free):
            return True
        self.lease.give_up()
        if mode is ReturnMode.IF_FREE:
            self.found_no_room()
        return False

    def _is_really_free(self) -> bool:
        """Asks the GPU itself whether there is room, since a restore without destroys the job."""
        assert self.checkpoint is not None
        reading = self.lease.machine.gpus.read(self.lease.card)
        if reading is None or not self.checkpoint.pids:
            return not self.checkpoint.pids
        own = [p for p in reading.processes if p.pid in self.checkpoint.pids]
        if (
            len(own) == len(self.checkpoint.pids)
            and sum(p.memory or 0 for p in own) >= self.checkpoint.nbytes
        ):
            return True  # Nothing has left.
        others = [p for p in reading.processes if p not in own and p.kind != "display"]
        if reading.mode == "prohibited" or (reading.mode == "exclusive" and others):
            return False
        return (
            reading.capacity - reading.used + sum(p.memory or 0 for p in own)
            >= self.checkpoint.needed
        )

    def _restore(self) -> CannotPark | None:
        assert self.tracer is not None
        try:
            self.tracer.call("restore", self.lease.machine.gpus.is_persistent(self.lease.card))
        except CannotPark as failure:
            if not self.tracer.is_alive:
                raise  # Another tracer will find out how far it came.
            return failure
        self.lease.settle()
        return None

    def _has_lost_its_tracer(self) -> bool:
        return self.checkpoint is not None and not (self.tracer and self.tracer.is_alive)

    def _take_over(self) -> None:
        assert self.checkpoint is not None
        if self.tracer:
            self.tracer.close()
            if self.tracer.ended_by:
                raise CannotPark("it has been killed")
        self.tracer = Tracer()
        alive = [pid for pid in self.checkpoint.pids if not processes.stat(pid).gone]
        try:
            self.tracer.call("take_over", alive, self.members(), _session())
        except CannotPark:
            self.tracer.step_aside()
            raise


def _session() -> int:
    return int(getattr(os, "getsid")(0))  # noqa: B009 (Windows has none, and never comes here.)


def _holds_soon(condition: Callable[[], bool]) -> bool:
    """Waits a little, since the driver may still be freeing the memory of a job that has ended."""
    deadline = time.monotonic() + 2
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return holds
