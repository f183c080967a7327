"""Getting a request granted: look, decide, and after a refusal wait in `line` and look again."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from .._core import queue
from .._core.model import Snapshot, Waiter, Want
from .._core.placement import Fit
from .._core.queue import Verdict
from .._ledger.ledger import LockLost
from .._ledger.records import LARGEST_RECORD
from .._ledger.scan import Contents, scan
from .._os.files import fresh_id
from .._os.native import Folder
from ..errors import InvalidRequestError, Reason
from .caller import Caller
from .lease import HeldLease

if TYPE_CHECKING:
    from .line import Line


class _View(NamedTuple):
    """One look at the machine, with what was decided from it."""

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
        self._timeout, self._caller = timeout, caller
        self._passed_over, self._revise = passed_over, revise
        self._start = time.monotonic()
        self._deadline = self._start + timeout
        self._me = Waiter(fresh_id(), lease.holder, want, arrival=caller.turn, turn=caller.turn)
        #: None until there is a sign that the request may have to wait.
        self._line: Line | None = None
        #: When we last woke each of the other waiters.
        self._woken: dict[str, float] = {}
        self._free_since: float | None = None
        # Frameworks are asked now, since under the ledger's lock they would hold everyone up.
        self._held = lease.held(want.gpus)

    def until_granted(self) -> None:
        """Return once the lease has been given its GPUs, or its new size."""
        granted = False
        try:
            self._look_until_granted()
            granted = True
        finally:
            if self._lease.wait:
                self._lease.stop_waiting()
                if not granted:
                    self._ledger.wake_lookouts()  # What we held back is free again.
            if self._line:
                outcome, waited = "got" if granted else "gave up on", time.monotonic() - self._start
                self._caller.notice.close(f"{outcome} {self._line.request} after {waited:.1f} s")

    def _look_until_granted(self) -> None:
        before = self._lease.record if self._lease.entry else None
        hopeful = True
        while True:
            while self._caller.is_stopped():  # With no heartbeat, we count as stopped too.
                time.sleep(0.2)
            self._check_cancelled()
            hopeful |= self._revise_request()
            view = None if hopeful else self._peek()
            try:
                view = view or self._ledger.locked(self._decide, self._deadline, self._at_lock)
            except LockLost:
                self._lease.revert(before)
                self._lease.stop_waiting()
                continue
            if view.mine.grant:
                self._wake_others(view)
                return
            if self._line is None:  # The next decision can put us in line.
                self._prepare_line().check(view.mine)
                # The turn is taken anew on joining. A grant before then sends this user's waiting
                # requests to the back, and with its older turn this one would pass them.
                self._me = self._me._replace(arrival=self._caller.turn, turn=self._caller.turn)
                continue
            self._wake_others(view)
            self._line.tell(view.snapshot, self._me, view.mine)
            self._check_cancelled()
            hopeful = self._line.sleep(view.snapshot, self._me, view.mine, view.files)

    def _prepare_line(self) -> "Line":
        """Load what waiting needs. It is never called under the lock, which that would prolong."""
        if self._line is None:
            from .line import Line

            self._line = Line(
                self._lease,
                self._me.want,
                self._timeout,
                self._deadline,
                self._caller,
                self._passed_over,
            )
        return self._line

    def _revise_request(self) -> bool:
        """Ask again what is wanted, and return whether that has changed."""
        if not (self._revise and self._line and self._lease.wait):
            return False
        want = self._revise()
        if want == self._me.want:
            return False
        self._me = self._me._replace(want=want)
        self._line.ask_for(want)
        return True

    def _decide(self, folder: Folder) -> _View:
        """Take the grant, or else keep our place in line. It runs under the ledger's lock."""
        view = self._survey(folder)
        if view.mine.grant:
            self._lease.accept(folder, view.snapshot, view.mine, self._me.want, self._held)
            self._leave_line(folder, view.snapshot)
        elif self._line:
            self._line.check(view.mine)
            self._me = self._me._replace(barred=view.mine.barred)
            self._line.join(folder, self._me, entries=len(view.files))
        return view

    def _survey(self, folder: Folder) -> _View:
        """Look at the machine under the lock, and at no more of it than a grant depends on.

        With nobody else in line, a grant depends neither on GPUs that are claimed whole, nor on
        deleted entries of GPUs that were not chosen. A refusal has to explain every GPU.
        """
        machine, want = self._machine, self._me.want
        contents = scan(folder, machine.uuids)
        is_alone = all(waiter.id == self._me.id for waiter in contents.waiters)
        candidates = _not_claimed_whole(want, contents) if is_alone else set()
        if len(candidates) < want.count:
            return self._judge(*machine.survey(folder, want.gpus, contents), folder)
        view = self._judge(machine.survey_only(folder, candidates, contents), contents)
        if view.mine.grant and not machine.has_unregistered(contents, view.mine.grant):
            return view
        return self._judge(*machine.survey(folder, want.gpus), folder)

    def _peek(self) -> _View | None:
        """Look without the lock, which a waiter must not be holding when Ctrl-Z finds it.

        Returns None if there is something to do that needs the lock.
        """
        entry = self._lease.wait
        if entry is None or not entry.intact():
            return None
        entry.heartbeat()
        snapshot, contents = self._machine.glance(self._me.want.gpus)
        if contents.dead or _new_turns(snapshot):
            return None
        view = self._judge(snapshot, contents)
        if view.mine.grant or view.mine.barred != self._me.barred:
            return None
        if self._me.sees_rules != entry.value.sees_rules:
            return None
        self._prepare_line().check(view.mine)
        return view

    def _judge(self, snapshot: Snapshot, contents: Contents, folder: Folder | None = None) -> _View:
        """Decide for everyone in line, with this request among them.

        *folder* is given under the lock. Users who hold less than others then go ahead.
        """
        me = self._me
        if not me.arrival:
            arrival = _latest(snapshot)
            me = me._replace(arrival=arrival, turn=arrival)
        turn = next((w.turn for w in snapshot.waiters if w.id == me.id), me.turn)
        self._me = me._replace(turn=turn, sees_rules=snapshot.policy is not None)
        others = (w for w in snapshot.waiters if w.id != me.id)
        snapshot = snapshot._replace(waiters=(*others, self._me))
        if folder and (turns := _new_turns(snapshot)):
            snapshot = _with_turns(folder, snapshot, turns)
            self._me = snapshot.waiters[-1]
        verdicts = queue.decide(snapshot, self._machine.gpus.distance)
        return _View(snapshot, contents.files, verdicts, self._once_quiet(verdicts[me.id]))

    def _once_quiet(self, verdict: Verdict) -> Verdict:
        """Put off a grant until the room has been free for as long as the caller asks.

        Meanwhile the others see that it could go, and so leave it the room.
        """
        now = time.monotonic()
        self._free_since = (self._free_since or now) if verdict.grant else None
        if self._free_since and now - self._free_since < self._caller.quiet:
            return Verdict(verdict.rooms, dict.fromkeys(verdict.fits, Fit(cause="yielding")))
        return verdict

    def _leave_line(self, folder: Folder, snapshot: Snapshot) -> None:
        """Remove our entry, and send this user's later requests to the back."""
        if self._lease.wait:
            self._lease.wait.hide(folder)
            now = _latest(snapshot)
            for waiter in queue.sent_back(snapshot.waiters, self._me):
                _set_turn(folder, waiter.id, now)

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

    def _check_cancelled(self) -> None:
        if self._lease.cancelled:
            raise InvalidRequestError(
                "This session was released while it was waiting to grow.",
                fix="Call acquire() again.",
            )

    def _at_lock(self, stuck: str | None) -> None:
        """Stay alive in line while another process has the lock, and name it if it is *stuck*."""
        self._check_cancelled()
        self._prepare_line()  # There is time for it now, and it may spare a busy ledger a decision.
        if self._lease.wait:
            self._lease.wait.heartbeat()
        if stuck:
            headline = f"waiting for {stuck}, which keeps the lock of {self._ledger.location.path}"
            self._caller.notice.show(headline, [], "")


def _not_claimed_whole(want: Want, contents: Contents) -> set[str]:
    """Return the request's GPUs, without those that another lease certainly keeps it from."""
    # The whole lease may be its parent or its own, and a low request yields to a grant on any GPU.
    # After a death, the readings tell whether the dead holder's memory has to be allowed for.
    if want.parent or want.replaces or want.low or contents.dead:
        return set(want.gpus)
    whole = (e for e in contents.leases if e.size.whole and not e.released and not e.parent)
    return set(want.gpus).difference(*(lease.parts for lease in whole))


def _new_turns(snapshot: Snapshot) -> dict[str, int]:
    if len({waiter.holder.uid for waiter in snapshot.waiters}) < 2:
        return {}
    from .._core.turns import new_turns

    return new_turns(snapshot, _latest(snapshot))


def _with_turns(folder: Folder, snapshot: Snapshot, turns: Mapping[str, int]) -> Snapshot:
    """Write these turns, and return the snapshot as others will now read it."""
    waiters = []
    for waiter in snapshot.waiters:
        if waiter.id in turns and _set_turn(folder, waiter.id, turns[waiter.id]):
            waiter = waiter._replace(turn=turns[waiter.id])
        waiters.append(waiter)
    return snapshot._replace(waiters=tuple(waiters))


def _set_turn(folder: Folder, id: str, turn: int) -> bool:
    """Return False if the waiter's record keeps its old turn."""
    record = f"{id}.json"
    if folder.stamp(record, turn) or folder.modified(record) is None:  # It is not in line yet.
        return True
    # Only its owner can set a file's time, so another user's record is replaced by a copy.
    with suppress(OSError):
        folder.write(record, folder.read(record, LARGEST_RECORD), via=f"{id}.tmp")
        return folder.stamp(record, turn)
    return False


def _latest(snapshot: Snapshot) -> int:
    """Return a turn after everyone's, even if the clock has been set back."""
    now = time.time_ns()
    plausible = (w.turn + queue.TURN_STEP for w in snapshot.waiters if w.turn < 2 * now)
    return max(now, *plausible, 0)
