"""What a request does once it has been refused: stand in line, say why, and sleep.

A claim that is granted at once never imports this module.
"""

import os
import time
from collections.abc import Sequence
from contextlib import closing, suppress

from .._caps.import_hook import real_module
from .._core import queue, reasons
from .._core.accounting import SETTLE
from .._core.model import Snapshot, Waiter, Want
from .._core.queue import Verdict
from .._core.request import describe
from .._ledger.entry import Entry
from .._ledger.scan import HEARTBEAT, MOST_ENTRIES
from .._ledger.wakeup import Wakeup
from .._os import processes
from .._os.native import Folder
from ..errors import AcquireTimeoutError, LedgerError, Reason
from .caller import Caller
from .feasibility import Feasibility
from .lease import HeldLease

#: Outsiders wake nobody, so a lookout reads the GPUs this often, in seconds.
_RECHECK = 1.0
#: It looks this often where it cannot count on being woken.
_POLL = 0.05
#: A dead holder's memory outlives its lock, so after any event the next looks come sooner.
_SOON = 0.01
#: The rules that hold a request back only until some job ends or rests.
_PASSING_RULES = ("load", "working", "user_limit")
_OWN_POOL = (
    "Other workers of this process's own pool hold the room. If their tasks do not already use "
    "`with gpusession.acquire(...)`, they will keep it for good. gpusession.Executor also frees "
    "what a task leaves on the GPU."
)


class Line:
    """One request's time in line. Its entry there is the lease's `wait`."""

    def __init__(
        self,
        lease: HeldLease,
        want: Want,
        timeout: float,
        deadline: float,
        caller: Caller,
        passed_over: Sequence[Reason],
    ) -> None:
        self._lease, self._ledger = lease, lease.machine.ledger
        self._timeout, self._deadline = timeout, deadline
        self._caller, self._passed_over = caller, passed_over
        self._pause = _SOON
        self.ask_for(want)

    def ask_for(self, want: Want) -> None:
        """Set what is wanted, which can change during the wait."""
        self._want = want
        self._feasibility = Feasibility(self._lease.machine, want, self._passed_over)

    @property
    def request(self) -> str:
        """What is wanted, in words."""
        text = describe(self._want.awaited, self._want.count)
        if self._want.returning:
            text += " to come back"
        if self._lease.machine.simulated:
            text += " (simulated)"
        return text

    def check(self, verdict: Verdict) -> None:
        """Raise if waiting is pointless, or its time is up."""
        self._feasibility.check(verdict)
        self._feasibility.check_limit(verdict, is_new=not self._caller.was_accepted)
        self._caller.was_accepted = True
        # Settling is our own doubt, not a lack of room, so even `timeout=0` sits it out.
        if not self._overdue(by=3 * SETTLE if _settling(verdict) else 0):
            return
        waited = f"within {round(self._timeout, 3):g} s" if self._timeout else "right now"
        raise AcquireTimeoutError(
            f"There is no room for {self.request} {waited}.",
            reasons.explain(verdict.rooms, verdict.fits, self._want),
            "Ask for less, or give a longer timeout.",
        )

    def join(self, folder: Folder, me: Waiter, entries: int) -> None:
        """Write or refresh our entry, under the lock of a ledger that has so many *entries*."""
        lease = self._lease
        if lease.wait and _published(lease.wait.value) != _published(me):
            # An entry has its GPUs in its name. The new one keeps the turn, under the same lock.
            lease.stop_waiting()
        if lease.wait is None:
            if entries >= MOST_ENTRIES:
                raise LedgerError(
                    f"The ledger {self._ledger.location.path} is full: {entries} entries.",
                    fix="Start fewer jobs at once.",
                )
            lease.wait = Entry(self._ledger.location, me)
        elif lease.wait.intact():
            lease.wait.heartbeat()
            return
        lease.wait.write(folder, me)

    def tell(self, snapshot: Snapshot, me: Waiter, verdict: Verdict) -> None:
        """Show the user our place in line, and who is in the way."""
        if _settling(verdict):
            return
        wanted = set(me.want.gpus)
        rivals = [w for w in snapshot.waiters if not w.stopped and wanted.intersection(w.want.gpus)]
        place = [w.id for w in queue.expected_order(rivals)].index(me.id) + 1
        details = list(map(str, reasons.explain(verdict.rooms, verdict.fits, me.want)))
        brief = reasons.held_by(verdict.rooms.values())
        if parks := [lease for lease in snapshot.leases if lease.id in verdict.parks]:
            names = ", ".join(reasons.who(lease.holder) for lease in parks)
            brief = f"{names} will be parked for it"
            details.append(f"{brief}.")
        if me.is_held_back:
            brief = reasons.rules_of(verdict.rooms, verdict.fits)
        causes = {found.cause for found in verdict.fits.values()}
        is_kept_out = me.is_held_back and causes.isdisjoint(_PASSING_RULES)
        self._caller.note_house_rule(brief if is_kept_out else None)
        if _held_by_own_pool(verdict):
            details.append(_OWN_POOL)
            brief += f". {_OWN_POOL}"
        headline = f"waiting for {self.request}, number {place} in line"
        self._caller.notice.show(headline, details, brief)

    def sleep(
        self, snapshot: Snapshot, me: Waiter, verdict: Verdict, files: dict[str, str]
    ) -> bool:
        """Sleep until it is worth looking again.

        Returns True if a lease has ended or another woke us, so that the next look may be granted.
        """
        entry = self._lease.wait
        assert entry is not None
        # A sub-lease that cannot fit has to see for itself whether that lasts.
        alone = _settling(verdict) or (verdict.hopeless and me.want.parent)
        guide = None if alone else queue.guide(snapshot.waiters, me)
        ids = [guide.id] if guide else [lease.id for lease in snapshot.leases]
        watched = [files[id] for id in ids if id in files]
        with closing(Wakeup(self._ledger.location, entry.descriptors[0], watched)) as wakeup:
            if guide and wakeup.reliable:
                woken = self._follow(entry, wakeup, crowd=len(files))
            else:
                may_rest = guide or (wakeup.reliable and not _settling(verdict))
                pause = min(self._pause, _RECHECK if may_rest else _POLL)
                woken = wakeup.wait(self._until_deadline(pause))
        self._pause = _SOON if woken else min(self._pause * 2, _RECHECK)
        return woken and (wakeup.called or not guide)

    def _follow(self, entry: Entry[Waiter], wakeup: Wakeup, crowd: int) -> bool:
        """Sleep while the guide watches, and return whether something woke us.

        The longer the line, the more seldom we look ourselves.
        """
        start, before = time.monotonic(), self._last_change()
        # All followers wake at the same instants, which costs far less than waking an idle CPU for
        # each of them.
        while not wakeup.wait(self._until_deadline(HEARTBEAT - time.time() % HEARTBEAT)):
            if self._caller.is_stopped():
                return False
            entry.heartbeat()
            slept = time.monotonic() - start
            if self._overdue() or wakeup.any_stopped() or slept > max(5, 2 * crowd):
                return False
            change = self._last_change()
            # To keep the message true, and to register again if our entry was deleted.
            if change != before and (slept > crowd / 10 or not entry.intact()):
                return False
        return True

    def _last_change(self) -> int | None:
        with suppress(OSError):
            return os.stat(self._ledger.location.path).st_mtime_ns
        return None

    def _overdue(self, by: float = 0) -> bool:
        return time.monotonic() >= self._deadline + by

    def _until_deadline(self, seconds: float) -> float:
        return min(seconds, max(self._deadline - time.monotonic(), _SOON))


def _published(waiter: Waiter) -> tuple[Want, tuple[str, ...], bool]:
    """Return what can change in a waiter's record."""
    return waiter.want, waiter.barred, waiter.sees_rules


def _settling(verdict: Verdict) -> bool:
    return any(fit.cause in ("settling", "yielding") for fit in verdict.fits.values())


def _held_by_own_pool(verdict: Verdict) -> bool:
    """Whether this is a worker of `multiprocessing`, and one of its siblings is in the way."""
    multiprocessing = real_module("multiprocessing")
    if not multiprocessing or multiprocessing.parent_process() is None:
        return False
    holders = (t.lease.holder for room in verdict.rooms.values() for t in room.tenants)
    others = (holder.pid for holder in holders if holder and holder.pid != os.getpid())
    # Not psutil: this is on the path to a grant, where its import would cost 20 ms.
    return any(processes.stat(pid).parent == os.getppid() for pid in others)
