"""Sharing a GPU's time: what a job's load is, who may start beside whom, and who is paused."""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile

from .accounting import Room, rooms
from .model import Lease, Load, Process, Reading, Snapshot, Want
from .placement import Fit, lets_in
from .reasons import who

#: Jobs whose loads add up to no more than this hardly slow each other.
LIGHT_TOGETHER = 0.5
#: One user's "auto" jobs fill a GPU at the first sum. Up to the second, the next one may start
#: early, so that its start-up is over when the others have done their work.
_FULL, _FULL_WITH_OVERLAP = 0.7, 1.7
#: Beside a working colleague, who would pay for any overlap, they fill it at this sum. Jobs that
#: are alike then add up to less than 1.
_FULL_IF_SHARED = 0.5


class LoadMeter:
    """Adds up a job's samples. Those that were taken beside a working neighbour are no load."""

    def __init__(self) -> None:
        self._seconds = self._seconds_alone = 0.0
        #: Of the time alone: the seconds of the samples that show work, and that work in seconds.
        self._seconds_working = self._work = 0.0

    def add(self, seconds: float, share: float, *, is_alone: bool) -> None:
        self._seconds += seconds
        if is_alone:
            self._seconds_alone += seconds
            self._work += share * seconds
            if share:
                self._seconds_working += seconds

    def load(self) -> Load | None:
        """Returns None until the job has been seen to work by itself for long enough."""
        if self._seconds_working < 1.5:
            return None
        share = round(self._work / self._seconds_alone, 2)
        while_working = round(self._work / self._seconds_working, 2)
        if self._seconds_alone < 0.8 * self._seconds:
            # Its time alone may have been mostly its start-up, so the higher figure is the safer.
            return Load(while_working, while_working, None)
        return Load(share, while_working, round(self._seconds, 1))

    def combined_with(self, expected: Load | None, guessed: Load | None = None) -> Load | None:
        """Returns the load that a lease publishes, from its job's history and from this run."""
        measured = self.load()
        if measured is None:
            return expected  # A guess alone must not pass for a known load.
        expected = expected or guessed
        if expected is None:
            return measured._replace(seconds=None)  # How long it will go on is not known.
        if measured.seconds is None and expected.seconds is not None:
            return expected.updated_by(measured)
        return Load(max(expected.share, measured.share), measured.while_working, expected.seconds)


def bar(room: Room, want: Want, uid: int, now: float) -> Fit | None:
    """Returns why this user's request may not start here yet, whatever memory is free."""
    if room.within or want.returning or want.replaces:
        return None
    leases = [tenant.lease for tenant in room.tenants if not tenant.lease.released]
    has_unlisted_work = room.reading.card.uuid in want.seen_working
    if want.low:
        working = [lease for lease in leases if lease.working and not lease.low]
        low = [lease for lease in leases if lease.low and not lease.paused_for]
        loads = [want.load, *(lease.load for lease in [*working, *low])]
        if has_unlisted_work or (working and not _are_light(loads)):
            name = who(working[0].holder) if working else "another process"
            return Fit(cause="working", detail=f"{name} is working here, and this job is low")
    if want.auto:
        own = [lease for lease in leases if lease.auto and _uid(lease) == uid]
        # An idle lease has no work to wait for, and an executor's caller waits for this very task.
        own = [lease for lease in own if lease.idle_since is None and lease.id != want.owner]
        # A low job is paused for a normal one, so it takes none of that one's time.
        own = [lease for lease in own if want.low or not lease.low]
        others = (lease for lease in leases if _uid(lease) != uid and lease.low <= want.low)
        is_shared = has_unlisted_work or any(lease.working for lease in others)
        if _is_full(own, now, is_shared=is_shared):
            return Fit(cause="load", detail='your "auto" jobs here already count as a full load')
    return None


def rivals(snapshot: Snapshot, reading: Reading) -> list[Process]:
    """Returns the processes on this card for whose work a low job is paused."""
    by_id = {lease.id: lease for lease in snapshot.leases}
    # What is left of a released sub-lease has no priority of its own.
    low = {id for id, e in by_id.items() if e.low or (_outermost(e, by_id) or e).low}
    return [p for p in reading.processes if p.kind == "compute" and p.lease not in low]


def pause_for(snapshot: Snapshot, lease: Lease, working: Collection[Process]) -> str | None:
    """Names whom a low lease is to be paused for, given the `rivals` that are working now."""
    if not working:
        return None
    by_id = {other.id: other for other in snapshot.leases}
    normal = {p.lease or p.pid: _outermost(by_id.get(p.lease or ""), by_id) for p in working}
    # Of several light low jobs, the older ones go on.
    older = [
        other
        for other in snapshot.leases
        if other.low and other.working and not (other.parent or other.paused_for)
        if other.parts.keys() & lease.parts.keys() and other.since < lease.since
    ]
    company = {other.id: other for other in [*normal.values(), *older] if other}
    loads = [lease.load, *(other.load for other in company.values())]
    if None not in normal.values() and _are_light(loads):
        return None
    first = min(working, key=lambda process: process.pid)
    holder = normal[first.lease or first.pid]
    return who(holder.holder) if holder else f"a process without a lease (pid {first.pid})"


def is_in_a_waiters_way(snapshot: Snapshot, lease: Lease) -> bool:
    """Returns whether a waiter of normal priority needs this lease's room, now or in the end."""
    waiters = [w for w in snapshot.waiters if not (w.want.low or w.stopped or w.want.parent)]
    for uuid, room in rooms(snapshot).items() if waiters else ():
        without = room.with_tenants(t for t in room.tenants if t.lease.id != lease.id)
        cases = [(room, without), (room.keeping([lease.id]), without.keeping(()))]
        if lease.low:  # The waiter may need the room of several low jobs, and of none by itself.
            normal = room.with_tenants(t for t in room.tenants if not t.lease.low)
            cases.append((_after_other_low_jobs(room, lease), normal))
        for waiter in waiters:
            is_wanted = uuid in lease.parts and uuid in waiter.open_gpus
            if is_wanted and any(lets_in(waiter.want, full, freed) for full, freed in cases):
                return True
    return False


def _after_other_low_jobs(room: Room, lease: Lease) -> Room:
    """Returns the room without the low jobs that give way before this one.

    Those are the ones that can be parked, and then the larger ones.
    """
    low = (tenant for tenant in room.tenants if tenant.lease.low)
    order = sorted(low, key=lambda t: (t.lease.offer is None, -t.amount, t.lease.id))
    earlier = set(takewhile(lambda id: id != lease.id, (tenant.lease.id for tenant in order)))
    return room.with_tenants(t for t in room.tenants if t.lease.id not in earlier)


def _is_full(own: Sequence[Lease], now: float, *, is_shared: bool) -> bool:
    """The new job's own load does not count, or light jobs would pass a heavy one for good."""
    if is_shared:
        return sum(lease.load.share if lease.load else 1 for lease in own) >= _FULL_IF_SHARED
    total = sum(lease.likely_load.share for lease in own if lease.likely_load)
    if total < _FULL:
        return False
    if total >= _FULL_WITH_OVERLAP:
        return True
    # If each job's work began at its grant and they took turns, they would be done by this time. In
    # truth all of that comes one start-up later, which is just what the next job needs.
    done_at = -math.inf
    for lease in sorted(own, key=lambda lease: lease.since):
        if load := lease.likely_load:
            work = math.inf if load.seconds is None else load.share * load.seconds
            done_at = max(done_at, lease.since) + work
    return now < done_at


def _are_light(loads: Iterable[Load | None]) -> bool:
    return sum(load.while_working if load else math.inf for load in loads) <= LIGHT_TOGETHER


def _outermost(lease: Lease | None, by_id: dict[str, Lease]) -> Lease | None:
    """A lease's load includes the work of its sub-leases."""
    while lease and (parent := by_id.get(lease.parent or "")) and parent.since < lease.since:
        lease = parent
    return lease


def _uid(lease: Lease) -> int | None:
    return lease.holder.uid if lease.holder else None
