"""An administrator's limits and reservations. They decide who is admitted, and never end a job."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from .accounting import Room
from .model import Card, Lease, Snapshot, Waiter
from .placement import Fit, nominal, shrinks
from .policy import Policy, Reservation, show_gpus, show_time
from .sizes import MiB
from .worth import Worth

#: The causes for which a request could not be granted even if the user's other leases ended.
ABOVE_LIMIT, BEHIND_OWN_LEASE = "above_user_limit", "behind_own_lease"
#: Seconds in which the launcher of a new low lease has to offer it for parking.
_TIME_TO_OFFER = 5
#: Budgets are rounded to whole MiB, and ten times 0.1 is not 1 in floating point.
_ROUNDING = 1e-3


def names_card(gpu: int | str, card: Card) -> bool:
    """A GPU's index or UUID also names its MIG slices."""
    if isinstance(gpu, int):
        return gpu == card.index
    return any(uuid.lower().startswith(gpu) for uuid in (card.uuid, card.parent or ""))


def covers(reservation: Reservation, card: Card) -> bool:
    return any(names_card(gpu, card) for gpu in reservation.gpus)


def gives_way(lease: Lease, now: float) -> bool:
    """Returns whether a lease is outside the rules, since it is low and can be parked."""
    is_new = lease.parkable and now - max(lease.since, lease.granted) < _TIME_TO_OFFER
    return lease.low and (lease.offer is not None or is_new)


class Rules:
    """The policy, applied to the machine as it is at one moment."""

    def __init__(self, policy: Policy, snapshot: Snapshot) -> None:
        self._policy, self._now, self._waiters = policy, snapshot.now, snapshot.waiters
        self._own_gpus: dict[str, set[str]] = {}
        for reservation in policy.reservations:
            if reservation.start <= self._now < reservation.end:
                uuids = {card.uuid for card in snapshot.cards if covers(reservation, card)}
                for user in reservation.users:
                    self._own_gpus.setdefault(user, set()).update(uuids)
        self._worth = Worth(snapshot.cards)
        self._leases = {lease.id: lease for lease in self._worth.counted(snapshot.leases)}

    def count_grant(self, lease: Lease, replaces: str | None) -> None:
        # What a shrinking holder gives back is not on offer until it has said so itself.
        old = self._leases.get(replaces or "")
        if old is None or self.worth_outside_own("", old) < self.worth_outside_own("", lease):
            id = old.id if old else lease.id
            self._leases[id] = lease._replace(id=id)

    def own_gpus(self, user: str) -> set[str]:
        """Returns the GPUs that are reserved for this user now."""
        return self._own_gpus.get(user, set())

    def left_to(self, user: str, replaces: str | None = None) -> float:
        """Returns how many more GPUs' worth this user may have."""
        others = (lease for lease in self._leases.values() if lease.id != replaces)
        return self._policy.limit_of(user) - self._held(user, others)

    def left_beside(self, user: str, lease_id: str | None) -> float:
        """Returns how many GPUs' worth this user may have once all but this lease have ended."""
        staying = (lease for lease in self._leases.values() if lease.id == lease_id)
        return self._policy.limit_of(user) - self._held(user, staying)

    def budget_within(self, worth: float, user: str, uuid: str, most: int) -> int:
        """Returns the largest budget on this GPU, up to *most*, that is within this *worth*."""
        if uuid in self.own_gpus(user) or worth >= 1 - _ROUNDING:
            return most
        return max(0, min(most, int(worth * self._worth.memory_of(uuid)) // MiB * MiB))

    def bars(self, waiter: Waiter, rooms: Mapping[str, Room]) -> dict[str, Fit]:
        """Returns, by UUID, why the waiter may not have a GPU now."""
        want = waiter.want
        if want.returning:  # It was admitted once, and no rule ends a job.
            return {}
        own, found = self.own_gpus(waiter.holder.user), {}
        outside_own = max(1, want.count - len(own.intersection(rooms)))
        for uuid, room in rooms.items():
            if room.within or shrinks(room, want):
                continue
            # A running job that had to wait to grow would keep a reserved GPU from ever emptying.
            is_running = want.replaces in self._leases
            bar = None if is_running else self._reservation_bar(waiter, room.reading.card)
            if uuid not in own:
                size = self._worth.of_size(uuid, want.size, nominal(room, want.size))
                limit = self.limit_bar(waiter, outside_own * size)
                # The end of a reservation is no hope for a request that the limit rules out.
                if limit and (bar is None or limit.cause in (ABOVE_LIMIT, BEHIND_OWN_LEASE)):
                    bar = limit
            if bar:
                found[uuid] = bar
        return found

    def worth_outside_own(self, user: str, lease: Lease) -> float:
        own = self.own_gpus(user)
        return sum(self._worth.of_part(lease, uuid) for uuid in lease.parts if uuid not in own)

    def limit_bar(self, waiter: Waiter, asked: float) -> Fit | None:
        """Returns why the waiter may not have so many more GPUs' worth, if it may not."""
        want, user = waiter.want, waiter.holder.user
        limit, left = self._policy.limit_of(user), self.left_to(user, want.replaces)
        if (want.low and want.parkable) or asked <= left + _ROUNDING:
            return None
        rule = f"the house rules allow {user} {show_gpus(limit)}"
        if asked > limit + _ROUNDING:
            detail = f"{rule}, with no end set, and this is {show_gpus(asked)}"
            return Fit(cause=ABOVE_LIMIT, detail=detail)
        staying = self._held(user, self._cannot_end_before(waiter))
        if asked + staying > limit + _ROUNDING:
            detail = f"{rule}, of which {round(staying, 2):g} cannot end before this is served"
            return Fit(cause=BEHIND_OWN_LEASE, detail=detail)
        return Fit(cause="user_limit", detail=f"{rule}, and {user} holds {show_gpus(limit - left)}")

    def _reservation_bar(self, waiter: Waiter, card: Card) -> Fit | None:
        want, user = waiter.want, waiter.holder.user
        reaches = self._now + (want.max_time or 0)
        covering = [r for r in self._policy.reservations if covers(r, card) and self._now < r.end]
        shared_with = [r for r in covering if user in r.users]
        for reservation in sorted(covering, key=lambda r: (r.start > self._now, -r.end)):
            begins = max(self._now, reservation.start)
            if reservation.users and want.low and want.parkable:
                continue
            if reservation.users and any(r.start <= begins < r.end for r in shared_with):
                continue
            if reservation.start <= self._now:
                return Fit(cause="reserved", detail=f"it is {reservation}")
            if reservation.start < reaches:
                when = f"from {show_time(reservation.start)}, which this job's max_time reaches"
                return Fit(cause="reserved", detail=f"{when}, it is {reservation}")
        return None

    def _held(self, user: str, leases: Iterable[Lease]) -> float:
        own = (lease for lease in leases if lease.holder and lease.holder.user == user)
        counting = (lease for lease in own if not gives_way(lease, self._now))
        return sum(self.worth_outside_own(user, lease) for lease in counting)

    def _cannot_end_before(self, waiter: Waiter) -> Sequence[Lease]:
        """Returns the lease of its executor's caller, and those that have waited longer to grow."""
        earlier = (w for w in self._waiters if w.arrival < waiter.arrival and w.want.replaces)
        ids: Collection[str | None] = {waiter.want.owner}
        if waiter.want.owner:  # Only a request that keeps a lease from ending can close a circle.
            ids = {*ids, *(w.want.replaces for w in earlier)}
        return [self._leases[id] for id in ids if id in self._leases and id != waiter.want.replaces]
