"""Who is served next.

Waiters stand in the order of their `turn`, which starts as their arrival. When one is served, the
later waiters of the same user go to the back. Users so take turns, and since a waiter is sent back
only by its user's earlier ones, it is sent back only so often. Waiters of low priority stand in
the same way behind all the others. `turns` also lets the users who hold least go first.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, product
from typing import TYPE_CHECKING, NamedTuple

from .accounting import Room, Tenant, rooms, unattributed
from .giving_way import to_park
from .model import Lease, Part, Snapshot, Waiter, Want
from .placement import FINAL, Distance, Fit, choose, fit, lets_in, shrinks, tightest
from .sizes import Size

if TYPE_CHECKING:
    from .house_rules import Rules

#: Nanoseconds between two turns. Some file systems keep no finer times.
TURN_STEP = 1000
#: Seconds. A sweep's next job joins the line just after the last one's grant, and a low request
#: must not slip in between.
_NEXT_OF_A_SWEEP = 0.5
#: A GPU's UUID. With a limit's `of` as well, it is held back only from requests under that limit.
_Reservation = str | tuple[str, str]


class Verdict(NamedTuple):
    """What a waiter gets now, given those before it."""

    #: The rooms as it finds them, and how it fits each.
    rooms: Mapping[str, Room]
    fits: Mapping[str, Fit]
    #: The budget on each GPU. Empty if it must wait.
    grant: Mapping[str, int] = {}
    #: Whether it would not fit even with every busy lease gone.
    hopeless: bool = False
    #: The ids of the leases that are to be parked for it.
    parks: tuple[str, ...] = ()
    #: The GPUs that a rule keeps it from. It reserves nothing there.
    barred: tuple[str, ...] = ()

    def size_for(self, want: Want) -> Size:
        """Returns the size of the lease that this grant makes."""
        if any(self.fits[uuid].is_partial for uuid in self.grant):
            return Size(nbytes=min(self.grant.values()))
        return want.size


def decide(snapshot: Snapshot, distance: Distance) -> dict[str, Verdict]:
    """Return a verdict for each waiter that is not stopped. All its grants can be made together."""
    claims = {lease.id for lease in snapshot.leases if not lease.released}
    lines: dict[str | None, list[Waiter]] = {}
    for waiter in sorted(snapshot.waiters, key=line_order):
        if not waiter.stopped:
            parent = waiter.want.parent
            lines.setdefault(parent if parent in claims else None, []).append(waiter)
    recent = (e for e in snapshot.leases if 0 <= snapshot.now - e.granted < _NEXT_OF_A_SWEEP)
    just_granted = {uuid for lease in recent if not lease.low for uuid in lease.parts}
    verdicts = {}
    for parent, line in lines.items():
        # Each is judged as it will judge itself, or room would be kept for one that never takes it.
        views = {
            on_host: rooms(snapshot if on_host else unattributed(snapshot), parent)
            for on_host in {waiter.holder.on_host for waiter in line}
        }
        granted = set() if parent else just_granted
        verdicts.update(_Round(views, line, distance, granted, snapshot).serve())
    return verdicts


def kept_out_by(
    lease_id: str, waiters: Iterable[Waiter], rooms: Mapping[str, Room]
) -> list[Waiter]:
    """List the waiters that an idle lease keeps off a GPU, now or once the busy ones end."""

    def opens(room: Room, want: Want) -> bool:
        busy = room.with_tenants(t for t in room.tenants if t.lease.idle_since is None)
        return lets_in(want, room, busy) or lets_in(want, room.keeping(()), busy.keeping(()))

    own = {uuid: r for uuid, r in rooms.items() if any(t.lease.id == lease_id for t in r.tenants)}
    outside = (w for w in waiters if not w.stopped and not w.want.parent)
    return [w for w in outside if any(opens(own[u], w.want) for u in w.want.gpus if u in own)]


def sent_back(waiters: Iterable[Waiter], served: Waiter) -> list[Waiter]:
    """List the same user's later waiters, which go to the back when one is *served*."""
    alike = (
        w for w in waiters if (w.holder.uid, w.want.low) == (served.holder.uid, served.want.low)
    )
    return [w for w in alike if w.arrival > served.arrival]


def expected_order(waiters: Iterable[Waiter]) -> list[Waiter]:
    """Sort the waiters as they will be served, if each is served when its turn comes."""
    turns: dict[tuple[int, bool], list[Waiter]] = {}
    for waiter in sorted(waiters, key=line_order):
        turns.setdefault((waiter.holder.uid, waiter.want.low), []).append(waiter)
    rounds = max(map(len, turns.values()), default=0)
    order = [line[n] for n in range(rounds) for line in turns.values() if n < len(line)]
    return sorted(order, key=lambda waiter: waiter.want.low)


def guide(waiters: Iterable[Waiter], me: Waiter) -> Waiter | None:
    """Find the latest earlier waiter that sees all that *me* does, and so can watch for both.

    A waiter with no guide is a lookout. Only lookouts read the GPUs while they wait.
    """
    if me.barred:  # It has to see for itself when a rule lets it go, and show that to the others.
        return None
    wanted = set(me.want.gpus)
    earlier = (w for w in waiters if (w.arrival, w.id) < (me.arrival, me.id) and not w.stopped)
    if me.want.is_hidden_from_old_releases:  # Any other waiter may be one that would never wake it.
        earlier = (w for w in earlier if w.want.is_hidden_from_old_releases)
    able = (
        w for w in earlier if w.holder.on_host == me.holder.on_host and wanted <= set(w.want.gpus)
    )
    return max(able, key=lambda w: (w.arrival, w.id), default=None)


def lookouts(waiters: Iterable[Waiter]) -> list[Waiter]:
    """List the waiters that have no guide, and so watch the leases and the GPUs themselves."""
    found: list[Waiter] = []
    for waiter in sorted(waiters, key=lambda w: (w.arrival, w.id)):
        if not waiter.stopped and guide(found, waiter) is None:
            found.append(waiter)
    return found


def line_order(waiter: Waiter) -> tuple[bool, int, int, str]:
    return waiter.want.low, waiter.turn, waiter.arrival, waiter.id


def _reservation(room: Room, found: Fit, want: Want) -> _Reservation:
    """Return what a refused request reserves: the GPU, or only its limit's part of it.

    A job that has used up its own part of a GPU must not keep other jobs from theirs.
    """
    uuid = room.reading.card.uuid
    return (uuid, tightest(room, want).of) if found.cause == "limit_reached" else uuid


class _Round:
    """One pass down a line, in which each waiter takes its room or holds some back."""

    def __init__(
        self,
        views: dict[bool, dict[str, Room]],
        line: Sequence[Waiter],
        distance: Distance,
        just_granted: set[str],
        snapshot: Snapshot,
    ) -> None:
        self.now = snapshot.now
        self.rules: Rules | None = None
        if snapshot.policy:
            from . import house_rules  # Most machines have no policy.

            self.rules = house_rules.Rules(snapshot.policy, snapshot)
        #: The rooms as they look on the host (True) and in a container (False).
        self.views = views
        self.line = list(line)
        self.distance = distance
        #: The GPUs on which a normal request has been granted a moment ago.
        self.just_granted = just_granted
        #: Leases that will not end until some waiter is served.
        self.owners = frozenset(w.want.owner for w in line if w.want.owner)
        tenants = (t for view in views.values() for room in view.values() for t in room.tenants)
        self.has_offers = any(tenant.lease.offer for tenant in tenants)
        self.held: set[_Reservation] = set()
        #: The part of `held` that also stops requests with an owner.
        self.held_firmly: set[_Reservation] = set()
        self._emptied: dict[tuple[int, frozenset[str]], Room] = {}

    def serve(self) -> dict[str, Verdict]:
        """Judge each waiter in turn, and return the verdicts by id."""
        verdicts = {}
        # A sweep asks the same thing hundreds of times.
        refused: dict[tuple[Want, bool, int, bool], Verdict] = {}
        while self.line:
            waiter = self.line.pop(0)
            case = waiter.want, waiter.holder.on_host, waiter.holder.uid, waiter.sees_rules
            verdict = verdicts[waiter.id] = refused.get(case) or self._judge(waiter)
            if verdict.grant:
                if not waiter.want.low and not waiter.want.parent:
                    self.just_granted.update(verdict.grant)
                self._admit(waiter, verdict)
                refused.clear()
                self._emptied.clear()
            elif not verdict.parks:  # The next such request needs other leases to give way.
                refused[case] = verdict
        return verdicts

    def _judge(self, waiter: Waiter) -> Verdict:
        """Apply the rules, and then judge the waiter by memory on the GPUs that they leave it."""
        want, view = waiter.want, self.views[waiter.holder.on_host]
        rooms = {uuid: view[uuid] for uuid in want.gpus if uuid in view}
        bars = self._load_bars(waiter, rooms)
        if self.rules is None:
            if waiter.sees_rules:  # We do not, as in a container that lacks the file.
                unseen = Fit(cause="reserved", detail="house rules that are not seen from here")
                bars = {uuid: unseen for uuid in waiter.barred if uuid in rooms} | bars
            return self._judge_unbarred(want, rooms, bars)
        bars |= self.rules.bars(waiter, rooms)
        own = self.rules.own_gpus(waiter.holder.user)
        if own:
            places = want.preferences or [0] * len(want.gpus)
            ranked = zip(want.gpus, places, strict=False)
            want = want._replace(preferences=tuple(0 if u in own else n + 1 for u, n in ranked))
        verdict = self._judge_unbarred(want, rooms, bars)
        if verdict.grant and own and want.count > 1 and not (want.returning or want.replaces):
            verdict = self._with_own_gpus_first(verdict, want, own)
            # The bars have counted on its getting all of its own GPUs, and some may be taken.
            asked = self.rules.worth_outside_own(waiter.holder.user, self._lease(waiter, verdict))
            if asked and (bar := self.rules.limit_bar(waiter, asked)):
                bars |= dict.fromkeys(rooms.keys() - own, bar._replace(cause="user_limit"))
                return self._judge_unbarred(want, rooms, bars)
        return verdict

    def _with_own_gpus_first(self, verdict: Verdict, want: Want, own: set[str]) -> Verdict:
        """Change a grant of several GPUs so that it has those that are reserved for its user."""
        free = [uuid for uuid, found in verdict.fits.items() if uuid in own and not found.cause]
        chosen = sorted(dict.fromkeys([*verdict.grant, *free]), key=lambda uuid: uuid not in own)
        rooms = {uuid: room for uuid, room in verdict.rooms.items() if uuid in chosen[: want.count]}
        return verdict._replace(grant=self._judge_by_memory(want.only_on(rooms), rooms).grant)

    def _judge_unbarred(
        self, want: Want, rooms: Mapping[str, Room], bars: Mapping[str, Fit]
    ) -> Verdict:
        if not bars:
            return self._judge_by_memory(want, rooms)
        barred = tuple(uuid for uuid in want.gpus if uuid in bars)
        narrowed = want.only_on([uuid for uuid in want.gpus if uuid not in bars])
        fits = {uuid: fit(room, want) for uuid, room in rooms.items()}
        fits |= {uuid: bar for uuid, bar in bars.items() if fits[uuid].cause not in FINAL}
        if len(narrowed.gpus) < want.count:
            return Verdict(rooms, fits, barred=barred)
        open_rooms = {uuid: room for uuid, room in rooms.items() if uuid not in bars}
        verdict = self._judge_by_memory(narrowed, open_rooms)
        return verdict._replace(rooms=rooms, fits={**fits, **verdict.fits}, barred=barred)

    def _load_bars(self, waiter: Waiter, rooms: Mapping[str, Room]) -> dict[str, Fit]:
        want, uid = waiter.want, waiter.holder.uid
        if not (want.auto or want.low):
            return {}
        from . import load  # Most claims have no need of it.

        found = {uuid: load.bar(room, want, uid, self.now) for uuid, room in rooms.items()}
        return {uuid: bar for uuid, bar in found.items() if bar}

    def _judge_by_memory(self, want: Want, rooms: Mapping[str, Room]) -> Verdict:
        fits = {uuid: fit(room, want) for uuid, room in rooms.items()}
        held = self._held_from(want)
        shown = {
            uuid: Fit(cause="queue")
            if uuid in held and not found.cause and not shrinks(rooms[uuid], want)
            else found
            for uuid, found in fits.items()
        }
        open_to_it = {uuid: found for uuid, found in shown.items() if not found.cause}
        if len(open_to_it) >= want.count:
            if want.low and not want.replaces and not self.just_granted.isdisjoint(rooms):
                return Verdict(rooms, shown | dict.fromkeys(open_to_it, Fit(cause="yielding")))
            chosen = choose(rooms, open_to_it, want, self.distance, self.now)
            grant = {uuid: fits[uuid].budget for uuid in chosen}
            if any(fits[uuid].is_partial for uuid in chosen):
                grant = dict.fromkeys(grant, min(grant.values()))
            return Verdict(rooms, shown, grant)
        if self.has_offers and not want.parent:
            plan = to_park({uuid: rooms[uuid] for uuid in rooms if uuid not in held}, want)
            if plan:
                self.held.update(plan)
                self.held_firmly.update(plan)
                return Verdict(rooms, shown, parks=tuple(id for ids in plan.values() for id in ids))
        return Verdict(rooms, shown, hopeless=not self._hold_back(want, rooms, fits))

    def _held_from(self, want: Want) -> set[_Reservation]:
        held = self.held_firmly if want.owner else self.held
        own = {limit.uuid for limit in want.limits if (limit.uuid, limit.of) in held}
        return held | own if own else held

    def _hold_back(self, want: Want, rooms: Mapping[str, Room], fits: Mapping[str, Fit]) -> bool:
        """Keep the GPUs nearest to fitting from later requests. Return False if none could fit."""
        staying = frozenset(filter(None, (want.owner, want.replaces)))
        by_nearness = sorted(rooms, key=lambda uuid: (fits[uuid].short, uuid not in self.held))
        possible = (uuid for uuid in by_nearness if self._fits_later(rooms[uuid], want, staying))
        nearest = list(islice(possible, want.count))
        # From inside a container some of its GPUs may be out of sight. They may well be fine.
        if len(nearest) + len(want.gpus) - len(rooms) < want.count:
            return False
        reservations = [_reservation(rooms[uuid], fits[uuid], want) for uuid in nearest]
        self.held.update(reservations)
        # If it waits for a lease whose end waits for a later request, that request must pass.
        if not self.owners or all(
            self._fits_later(rooms[uuid], want, self.owners | staying) for uuid in nearest
        ):
            self.held_firmly.update(reservations)
        return True

    def _fits_later(self, room: Room, want: Want, staying: frozenset[str]) -> bool:
        key = id(room), staying
        if key not in self._emptied:
            self._emptied[key] = room.keeping(staying)
        return not fit(self._emptied[key], want).cause

    def _lease(self, waiter: Waiter, verdict: Verdict) -> Lease:
        parts = {uuid: Part(budget) for uuid, budget in verdict.grant.items()}
        size = verdict.size_for(waiter.want)
        return waiter.want.as_lease(Lease(waiter.id, waiter.holder, parts, size, self.now))

    def _admit(self, waiter: Waiter, verdict: Verdict) -> None:
        """Count a grant in the rooms, so that the waiters behind it cannot have the same bytes."""
        want, grant, lease = waiter.want, verdict.grant, self._lease(waiter, verdict)
        if self.rules and not any(verdict.rooms[uuid].within for uuid in grant):
            self.rules.count_grant(lease, want.replaces)
        for view, (uuid, budget) in product(self.views.values(), grant.items()):
            room = view[uuid]
            # What a shrinking holder gives back is not on offer until it has said so itself.
            before = [t.amount for t in room.tenants if t.lease.id == want.replaces]
            others = [t for t in room.tenants if t.lease.id != want.replaces]
            tenant = Tenant(lease, max([budget, *before]), promised=True)
            view[uuid] = room.with_tenants([*others, tenant])
        back = {w.id for w in sent_back(self.line, waiter)}
        self.line.sort(key=lambda w: (w.want.low, w.id in back))
