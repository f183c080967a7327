"""One lease's way out of its GPU and back. Jobs and notebooks differ only in when they take it."""

import enum
import math
import os
import threading
import time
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
from . import obstacles
from .room import Lookout, Room
from .tracer import Refusal, Tracer

#: Seconds for which a low job's room must be free before it comes back, so that a burst of short
#: jobs costs it a single park.
QUIET = 5.0
#: A restore may need a little more than NVML had put down to the process.
_SPARE = 128 * MiB
_LOOKOUT = Lookout()


class Way(enum.Enum):
    """How a parked lease asks for its room."""

    FIRST = "ahead of all waiters"
    LOW = "behind normal waiters, once the room has been free for a while"
    IF_FREE = "only if nobody has the room or waits for it"


class Cargo(NamedTuple):
    """What has left the GPU. It is all that another process needs to bring it back."""

    pids: list[int]
    nbytes: int
    #: What must be free for its restore.
    needed: int


class Parker:
    """Call `tick` several times a second. A thread of its own does all that takes long."""

    def __init__(self, room: Room) -> None:
        self.room = room
        self.cargo: Cargo | None = None
        self.tracer: Tracer | None = None
        self._thread: threading.Thread | None = None
        self._leaving: Offer | None = None
        self._taking: Way | None = None
        self._offering = threading.Lock()
        #: Whether it has kept its room, since it was wanted back as its memory left.
        self._has_kept_room = False
        self._refusals, self._next_try = 0, 0.0
        self.is_closed = False

    def readiness(self) -> str | None:
        """What it offers: "now", "later", or None."""
        raise NotImplementedError

    def is_ordered(self) -> bool:
        """Whether its owner wants it parked, whether or not anyone waits."""
        return False

    def way_back(self) -> Way | None:
        """None to stay parked."""
        raise NotImplementedError

    def members(self) -> list[int]:
        """The processes to hold still, the oldest first."""
        return []

    def begin(self, users: list[int]) -> None:
        """Before anything is touched. *users* are its processes on the GPU. It may refuse."""

    def before_lock(self) -> None:
        """There is a cargo and a tracer, which has done nothing yet. It may refuse."""

    def commit(self, why: str) -> None:
        """Once they are locked and held, and before their memory moves. It may refuse."""

    def found_no_room(self) -> None:
        """After a try with `Way.IF_FREE`."""

    def end(self, refusal: Refusal | None, *, is_lost: bool) -> None:
        """It runs again, or never stopped. Or it *is_lost*, since its restore has failed."""

    def notice(self) -> Notice:
        return Notice(silent=True)

    @property
    def is_away(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def tick(self) -> None:
        self.room.keep_listed(is_held=self.is_away)
        if self.is_away and (self.way_back() != self._taking or self._has_lost_its_tracer()):
            self.room.stop_waiting()
        is_ready = not self.is_away and not self.is_closed and time.monotonic() >= self._next_try
        when = self.readiness() if is_ready else None
        if self._offering.acquire(blocking=False):
            try:
                with suppress(GpuSessionError):  # Someone is stuck in the ledger's lock.
                    self.room.offer(self._leaving or (Offer(when) if when else None))
            finally:
                self._offering.release()
        if self.is_away or self.is_closed:
            return
        snapshot = _LOOKOUT.snapshot(self.room.machine) if when == "now" else None
        if self.is_ordered() or (snapshot and self.room.wanted_by(snapshot)):
            self._thread = threading.Thread(
                target=self._run, name="gpusession-parking", daemon=True
            )
            with suppress(RuntimeError):  # The interpreter is shutting down.
                self._thread.start()

    def close(self) -> None:
        """The job has ended, or its lease has."""
        self.is_closed = True
        while self._thread and self.is_away:
            self.room.stop_waiting()
            self._thread.join(0.05)
        self.room.close()

    def come_back(self) -> Refusal | None:
        """Once it is wanted back and has room. Gives the reason if its restore fails."""
        while not self.is_closed:
            try:
                if self._has_lost_its_tracer():
                    self._take_over()
                self._taking = way = self.way_back()
                if way is None and self._has_kept_room:
                    self.room.give_up()
                self._has_kept_room = False
                if way is None:
                    time.sleep(0.05)
                elif self._regain(way):
                    return self._restore()
            except AcquireTimeoutError:
                self.found_no_room()
            except (GpuSessionError, Refusal, OSError):  # It waits for better times, unharmed.
                time.sleep(0.05 if self.way_back() != self._taking else 0.5)
        return None

    def _run(self) -> None:
        refusal = failure = None
        try:
            self._leave()
        except Exception as error:  # Whatever it is, the job must not be left locked.
            refusal = error if isinstance(error, Refusal) else Refusal(str(error).rstrip("."))
        self._leaving = None
        if self.cargo:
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
        self.cargo = None

    def _leave(self) -> None:
        with self._offering:
            decided = self.room.machine.ledger.locked(self._decide, time.monotonic())
        if decided is None:
            return
        why, cargo = decided
        self.begin(cargo.pids)
        obstacles.check_processes(cargo.pids)
        self.tracer, self.cargo = Tracer(), cargo
        self.before_lock()
        self.tracer.order("lock", cargo.pids)
        self._hold_all(self.tracer)
        self.cargo = self._check_held(cargo)
        self.commit(why)
        self.tracer.order("checkpoint")
        self._has_kept_room = self.way_back() is Way.FIRST
        if not self._has_kept_room:
            self.room.give_up()

    def _decide(self, folder: Folder) -> tuple[str, Cargo] | None:
        """Under the ledger's lock, so that no two park for one waiter or count on the same RAM."""
        snapshot, _ = self.room.machine.survey(folder, [self.room.card.uuid])
        waiter = None if self.is_ordered() else self.room.wanted_by(snapshot)
        if not waiter and not self.is_ordered():
            return None
        if not self.room.family(snapshot.leases):
            raise Refusal("it has given up the lease that it started with", lasting=True)
        if not all(r.itemised for r in snapshot.readings if r.card.uuid == self.room.card.uuid):
            raise Refusal(obstacles.UNATTRIBUTED)
        users = self.room.users(snapshot)
        self._check_ram(users, snapshot)
        self._leaving = Offer("leaving", sum(users.values()))
        self.room.offer(self._leaving, folder)
        why = f"to make room for {reasons.who(waiter)}" if waiter else "as you asked"
        return why, Cargo(list(users), sum(users.values()), 0)

    def _hold_all(self, tracer: Tracer) -> None:
        """Also those that are not on the GPU, since they could start to use it."""
        held: list[int] = []
        while new := [pid for pid in self.members() if pid not in held]:
            held += new
            tracer.order("hold", new, _session())

    def _check_held(self, cargo: Cargo) -> Cargo:
        """Gives its size now that it cannot change."""
        machine = self.room.machine
        try:
            snapshot, _ = machine.ledger.locked(
                lambda folder: machine.survey(folder, [self.room.card.uuid]), time.monotonic()
            )
        except AcquireTimeoutError:
            raise Refusal("it was caught inside the ledger's lock") from None
        users = self.room.users(snapshot)
        readings = {reading.card.uuid: reading for reading in snapshot.readings}
        reading = readings.get(self.room.card.uuid)
        if users.keys() != set(cargo.pids) or reading is None or not reading.itemised:
            raise Refusal("its processes on the GPU were changing")
        obstacles.check_sharing(cargo.pids)
        nbytes = sum(users.values())
        if nbytes > cargo.nbytes:
            self._check_ram(users, snapshot)
        self._leaving = Offer("leaving", nbytes)
        spare = min(_SPARE, reading.capacity - reading.used) if nbytes else 0
        return Cargo(cargo.pids, nbytes, nbytes + spare)

    def _check_ram(self, users: dict[int, int], snapshot: Snapshot) -> None:
        others = sum(e.offer.moving for e in snapshot.leases if e.offer and e.id != self.room.id)
        for pid in users:
            obstacles.check_ram(pid, sum(users.values()), others)

    def _undo(self) -> Refusal | None:
        """After a refusal. It has kept its room, but some of its memory may have left."""
        while not self.is_closed:
            with suppress(Refusal, GpuSessionError, OSError):
                if self._has_lost_its_tracer():
                    self._take_over()
                if self._is_really_free():
                    return self._restore()
            time.sleep(0.2)
        return None

    def _regain(self, way: Way) -> bool:
        assert self.cargo is not None
        caller = Caller(self.notice() if way is Way.FIRST else Notice(silent=True))
        caller.quiet = QUIET if way is Way.LOW else 0
        timeout, low = 0 if way is Way.IF_FREE else math.inf, way is Way.LOW
        self.room.regain(self.cargo.nbytes, caller, timeout, low=low, first=way is not Way.IF_FREE)
        if _soon(self._is_really_free):
            return True
        self.room.give_up()
        if way is Way.IF_FREE:
            self.found_no_room()
        return False

    def _is_really_free(self) -> bool:
        """A restore without room destroys the job, so the ledger's word is not enough."""
        assert self.cargo is not None
        reading = self.room.machine.gpus.read(self.room.card)
        if reading is None or not self.cargo.pids:
            return not self.cargo.pids
        own = [p for p in reading.processes if p.pid in self.cargo.pids]
        if (
            len(own) == len(self.cargo.pids)
            and sum(p.memory or 0 for p in own) >= self.cargo.nbytes
        ):
            return True  # Nothing has left.
        others = [p for p in reading.processes if p not in own and p.kind != "display"]
        if reading.mode == "prohibited" or (reading.mode == "exclusive" and others):
            return False
        return (
            reading.capacity - reading.used + sum(p.memory or 0 for p in own) >= self.cargo.needed
        )

    def _restore(self) -> Refusal | None:
        assert self.tracer is not None
        try:
            self.tracer.order("restore", self.room.machine.gpus.is_persistent(self.room.card))
        except Refusal as failure:
            if not self.tracer.is_alive:
                raise  # Another tracer will find out how far it came.
            return failure
        self.room.settle()
        return None

    def _has_lost_its_tracer(self) -> bool:
        return self.cargo is not None and not (self.tracer and self.tracer.is_alive)

    def _take_over(self) -> None:
        assert self.cargo is not None
        if self.tracer:
            self.tracer.close()
            if self.tracer.ended_by:
                raise Refusal("it has been killed")
        self.tracer = Tracer()
        alive = [pid for pid in self.cargo.pids if not processes.stat(pid).gone]
        try:
            self.tracer.order("take_over", alive, self.members(), _session())
        except Refusal:
            self.tracer.step_aside()
            raise


def _session() -> int:
    return int(getattr(os, "getsid")(0))  # noqa: B009 (Windows has none, and never comes here.)


def _soon(condition: Callable[[], bool]) -> bool:
    """The driver may still be freeing the memory of a job that has ended."""
    deadline = time.monotonic() + 2
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return holds
