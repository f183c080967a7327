"""Getting a request granted: look, decide, and sleep in line until it is worth looking again."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from .._caps.import_hook import real_module
from .._core import queue, reasons
from .._core.accounting import SETTLE
from .._core.model import Snapshot, Waiter, Want
from .._core.placement import Fit
from .._core.queue import Verdict
from .._core.request import describe
from .._ledger.entry import Entry
from .._ledger.ledger import LockLost
from .._ledger.scan import HEARTBEAT, MOST_ENTRIES, Contents
from .._ledger.wakeup import Wakeup
from .._os import processes
from .._os.files import fresh_id
from .._os.native import Folder
from ..errors import AcquireTimeoutError, InvalidRequestError, LedgerError, Reason
from .caller import Caller
from .feasibility import Feasibility
from .lease import HeldLease

#: Outsiders wake nobody, so a lookout reads the GPUs this often, in seconds.
_RECHECK = 1.0
#: A dead holder's memory outlives its lock, so after any event the next looks come sooner.
_SOON = 0.01
_OWN_POOL = (
    "Other workers of this process's own pool hold the room. If their tasks do not already use "
    "`with gpusession.acquire(...)`, they will keep it for good. gpusession.Executor also frees "
    "what a task leaves on the GPU."
)


class _View(NamedTuple):
    snapshot: Snapshot
    #: The file that each entry locks, by id.
    files: dict[str, str]
    verdicts: dict[str, Verdict]
    mine: Verdict


class Wait:
    """One request, from its first look at the machine to its grant."""

    def __init__(
        self,
        lease: HeldLease,
        want: Want,
        timeout: float,
        caller: Caller,
        passed_over: Sequence[Reason] = (),
        revise: Callable[[], Want] | None = None,
    ) -> None:
        """*revise* gives what is wanted by now, if that can change during the wait."""
        self._lease, self._machine, self._ledger = lease, lease.machine, lease.machine.ledger
        self._timeout, self._caller, self._notice = timeout, caller, caller.notice
        self._passed_over, self._revise = passed_over, revise
        self._feasibility = Feasibility(lease.machine, want, passed_over)
        self._start = time.monotonic()
        self._deadline = self._start + timeout
        self._me = Waiter(fresh_id(), lease.holder, want, arrival=caller.turn, turn=caller.turn)
        self._woken: dict[str, float] = {}
        self._pause = _SOON
        self._free_since: float | None = None
        # Frameworks are asked now, since under the ledger's lock they would hold everyone up.
        self._held = lease.held(want.gpus)

    @property
    def _entry(self) -> Entry[Waiter] | None:
        return self._lease.wait

    @property
    def _asked(self) -> str:
        want = self._me.want
        asked = describe(want.size, want.count) + " to come back" * want.returning
        return asked + " (simulated)" * self._machine.simulated

    def until_granted(self) -> None:
        """Return once the lease has been given its GPUs, or its new size."""
        before = self._lease.record if self._lease.entry else None
        outcome, hopeful = "gave up on", True
        try:
            while True:
                while self._caller.is_stopped():  # With no heartbeat, we count as stopped too.
                    time.sleep(0.2)
                self._check_cancelled()
                if self._revise and self._entry and (want := self._revise()) != self._me.want:
                    self._me, hopeful = self._me._replace(want=want), True
                    self._feasibility = Feasibility(self._machine, want, self._passed_over)
                view = None if hopeful else self._peek()
                if view:
                    self._check(view.mine)
                try:
                    view = view or self._ledger.locked(self._decide, self._deadline, self._at_lock)
                except LockLost:
                    self._lease.revert(before)
                    self._lease.stop_waiting()
                    continue
                self._wake_others(view)
                if view.mine.grant:
                    outcome = "got"
                    return
                self._tell(view.snapshot, view.mine)
                self._check_cancelled()
                hopeful = self._sleep(view.snapshot, view.mine, view.files)
        finally:
            if self._entry:
                self._lease.stop_waiting()
                if outcome != "got":
                    self._ledger.wake_lookouts()  # What we held back is free again.
            waited = time.monotonic() - self._start
            self._notice.close(f"{outcome} {self._asked} after {waited:.1f} s")

    def _decide(self, folder: Folder) -> _View:
        view = self._judge(*self._machine.survey(folder, self._me.want.gpus))
        if view.mine.grant:
            self._lease.accept(folder, view.snapshot, view.mine, self._me.want, self._held)
            self._leave_line(folder, view.snapshot)
        else:
            self._check(view.mine)
            self._join_line(folder, view.files)
        return view

    def _peek(self) -> _View | None:
        """Look without the lock, which a waiter must not be holding when Ctrl-Z finds it.

        None if there is something to do that needs the lock.
        """
        if self._entry is None or not self._entry.intact():
            return None
        self._entry.heartbeat()
        snapshot, contents = self._machine.glance(self._me.want.gpus)
        view = None if contents.dead else self._judge(snapshot, contents)
        return None if view and view.mine.grant else view

    def _judge(self, snapshot: Snapshot, contents: Contents) -> _View:
        me = self._me
        if not me.arrival:
            arrival = _latest(snapshot)
            me = me._replace(arrival=arrival, turn=arrival)
        turn = next((w.turn for w in snapshot.waiters if w.id == me.id), me.turn)
        self._me = me._replace(turn=turn)
        others = (w for w in snapshot.waiters if w.id != me.id)
        snapshot = snapshot._replace(waiters=(*others, self._me))
        verdicts = queue.decide(snapshot, self._machine.gpus.distance)
        return _View(snapshot, contents.files, verdicts, self._once_quiet(verdicts[me.id]))

    def _once_quiet(self, verdict: Verdict) -> Verdict:
        """Meanwhile the others see that it could go, and so leave it the room."""
        now = time.monotonic()
        self._free_since = (self._free_since or now) if verdict.grant else None
        if self._free_since and now - self._free_since < self._caller.quiet:
            return Verdict(verdict.rooms, dict.fromkeys(verdict.fits, Fit(cause="yielding")))
        return verdict

    def _join_line(self, folder: Folder, files: dict[str, str]) -> None:
        if self._entry and self._entry.value.want != self._me.want:
            # An entry has its GPUs in its name. The new one keeps the turn, under the same lock.
            self._lease.stop_waiting()
        if self._entry is None:
            if len(files) >= MOST_ENTRIES:
                raise LedgerError(
                    f"The ledger {self._ledger.location.path} is full: {len(files)} entries.",
                    fix="Start fewer jobs at once.",
                )
            self._lease.wait = Entry(self._ledger.location, self._me)
        elif self._entry.intact():
            self._entry.heartbeat()
            return
        assert self._entry is not None
        self._entry.write(folder, self._me)

    def _leave_line(self, folder: Folder, snapshot: Snapshot) -> None:
        if self._entry:
            self._entry.hide(folder)
            now = _latest(snapshot)
            for waiter in queue.sent_back(snapshot.waiters, self._me):
                folder.stamp(f"{waiter.id}.json", now)

    def _wake_others(self, view: _View) -> None:
        """Wake those who can go. Two that disagree must not wake each other without rest."""
        now = time.monotonic()
        self._woken = {id: when for id, when in self._woken.items() if now - when < 0.2}
        due = {
            id for id, verdict in view.verdicts.items() if verdict.grant and id not in self._woken
        }
        if view.mine.grant:  # The lookouts have a new lease to watch.
            due.update(waiter.id for waiter in queue.lookouts(view.snapshot.waiters))
        due.discard(self._me.id)
        self._woken.update(dict.fromkeys(due, now))
        self._ledger.wake(view.files[id] for id in due)

    def _sleep(self, snapshot: Snapshot, verdict: Verdict, files: dict[str, str]) -> bool:
        """True if a lease has ended or another woke us, so that the next look may be granted."""
        assert self._entry is not None
        # A sub-lease that cannot fit has to see for itself whether that lasts.
        alone = _settling(verdict) or (verdict.hopeless and self._me.want.parent)
        guide = None if alone else queue.guide(snapshot.waiters, self._me)
        ids = [guide.id] if guide else [lease.id for lease in snapshot.leases]
        watched = [files[id] for id in ids if id in files]
        with closing(Wakeup(self._ledger.location, self._entry.descriptors[0], watched)) as wakeup:
            if guide and wakeup.reliable:
                woken = self._follow(wakeup, crowd=len(files))
            else:
                longest = (
                    _RECHECK if guide or (wakeup.reliable and not _settling(verdict)) else 0.05
                )
                woken = wakeup.wait(self._until_deadline(min(self._pause, longest)))
        self._pause = _SOON if woken else min(self._pause * 2, _RECHECK)
        return woken and (wakeup.called or not guide)

    def _follow(self, wakeup: Wakeup, crowd: int) -> bool:
        """Sleep while the guide watches. The longer the line, the more seldom we look ourselves."""
        assert self._entry is not None
        start, before = time.monotonic(), self._last_change()
        # All followers wake at the same instants, which costs far less than waking an idle CPU for
        # each of them.
        while not wakeup.wait(self._until_deadline(HEARTBEAT - time.time() % HEARTBEAT)):
            if self._caller.is_stopped():
                return False
            self._entry.heartbeat()
            slept = time.monotonic() - start
            if self._overdue() or wakeup.any_stopped() or slept > max(5, 2 * crowd):
                return False
            change = self._last_change()
            # To keep the message true, and to register again if our entry was deleted.
            if change != before and (slept > crowd / 10 or not self._entry.intact()):
                return False
        return True

    def _last_change(self) -> int | None:
        with suppress(OSError):
            return os.stat(self._ledger.location.path).st_mtime_ns
        return None

    def _check(self, verdict: Verdict) -> None:
        """Raise if waiting is pointless, or its time is up."""
        self._feasibility.check(verdict)
        # Settling is our own doubt, not a lack of room, so even `timeout=0` sits it out.
        if not self._overdue(by=3 * SETTLE if _settling(verdict) else 0):
            return
        waited = f"within {round(self._timeout, 3):g} s" if self._timeout else "right now"
        raise AcquireTimeoutError(
            f"There is no room for {self._asked} {waited}.",
            reasons.explain(verdict.rooms, verdict.fits, self._me.want),
            "Ask for less, or give a longer timeout.",
        )

    def _tell(self, snapshot: Snapshot, verdict: Verdict) -> None:
        if _settling(verdict):
            return
        wanted = set(self._me.want.gpus)
        rivals = [w for w in snapshot.waiters if not w.stopped and wanted.intersection(w.want.gpus)]
        place = [w.id for w in queue.expected_order(rivals)].index(self._me.id) + 1
        details = list(map(str, reasons.explain(verdict.rooms, verdict.fits, self._me.want)))
        brief = reasons.held_by(verdict.rooms.values())
        if parks := [lease for lease in snapshot.leases if lease.id in verdict.parks]:
            brief = (
                f"{', '.join(reasons.who(lease.holder) for lease in parks)} will be parked for it"
            )
            details.append(f"{brief}.")
        if _held_by_own_pool(verdict):
            details.append(_OWN_POOL)
            brief += f". {_OWN_POOL}"
        self._notice.show(f"waiting for {self._asked}, number {place} in line", details, brief)

    def _check_cancelled(self) -> None:
        if self._lease.cancelled:
            raise InvalidRequestError(
                "This session was released while it was waiting to grow.",
                fix="Call acquire() again.",
            )

    def _at_lock(self, stuck: str | None) -> None:
        self._check_cancelled()
        if self._entry:
            self._entry.heartbeat()
        if stuck:
            where = self._ledger.location.path
            self._notice.show(f"waiting for {stuck}, which keeps the lock of {where}", [], "")

    def _overdue(self, by: float = 0) -> bool:
        return time.monotonic() >= self._deadline + by

    def _until_deadline(self, seconds: float) -> float:
        return min(seconds, max(self._deadline - time.monotonic(), _SOON))


def _settling(verdict: Verdict) -> bool:
    return any(fit.cause in ("settling", "yielding") for fit in verdict.fits.values())


def _held_by_own_pool(verdict: Verdict) -> bool:
    multiprocessing = real_module("multiprocessing")
    if not multiprocessing or multiprocessing.parent_process() is None:
        return False
    holders = (t.lease.holder for room in verdict.rooms.values() for t in room.tenants)
    return any(
        h and processes.stat(h.pid).parent == os.getppid() and h.pid != os.getpid() for h in holders
    )


def _latest(snapshot: Snapshot) -> int:
    """A turn after everyone's, even if the clock has been set back."""
    now = time.time_ns()
    plausible = (w.turn + 1000 for w in snapshot.waiters if w.turn < 2 * now)
    return max(now, *plausible, 0)
