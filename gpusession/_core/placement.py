"""Whether a request fits a room, and which of the rooms that fit are best."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from .accounting import STRAY, Room, Tenant
from .model import Limit, Want
from .sizes import LEAST_BUDGET, GiB, MiB, Size

#: A released session that holds no more than this has only its context left.
IDLE_CONTEXT = GiB + 256 * MiB

#: The causes that no amount of waiting removes.
FINAL = ("prohibited", "too_small", "share_too_small", "over_limit")
#: Seconds. A lease that is younger, and has not worked yet, is taken to be starting up.
_START_UP = 30

#: How far apart two GPUs are, by UUID: 0 for NVLink, 1 for a PCIe switch, 2 for anything else.
Distance = Callable[[str, str], int]


class Fit(NamedTuple):
    """A budget, or the cause for which there is none and how many bytes are in the way."""

    budget: int = 0
    cause: str | None = None
    short: int = 0
    #: Whether the budget is the largest room that is free, and less than was asked for.
    is_partial: bool = False
    #: If a rule is the cause, what the user is told.
    detail: str = ""


def slack(nominal: int) -> int:
    """Return how far a share may shrink, so that a stray context does not lock it out."""
    return min(max(GiB, nominal // 20), nominal // 3)


def nominal(room: Room, size: Size) -> int:
    """Return the bytes that *size* stands for in this room."""
    if size.share is not None:
        return int(size.share * room.offer) // MiB * MiB
    return min(room.size, room.offer) if size.nbytes is None else size.nbytes


def _ruled_out(room: Room, size: Size, asked: int) -> str | None:
    """Return the cause for which no amount of waiting would help, if there is one."""
    if room.reading.mode == "prohibited":
        return "prohibited"
    if asked < LEAST_BUDGET:
        return "share_too_small"
    if size.share is not None:
        return "too_small" if size.share > _share_limit(room) or _least(asked) > room.size else None
    # With unified memory the offer moves with the system's use, so it rules nothing out.
    limit = room.size if room.reading.unified else min(room.size, room.offer)
    return "too_small" if asked > limit else None


def limits_on(room: Room, want: Want) -> list[Limit]:
    """List the request's limits on this card, the tightest first.

    A sub-lease has none, since its parent has been counted.
    """
    found = (limit for limit in want.limits if limit.uuid == room.reading.card.uuid)
    return [] if room.within else sorted(found, key=lambda limit: nominal(room, limit.size))


def counted_against(limit: Limit, tenants: Sequence[Tenant]) -> list[Tenant]:
    """List the tenants whose memory counts towards a limit."""
    claims = (tenant for tenant in tenants if limit.pooled and not is_idle_context(tenant))
    return [t for t in claims if any(theirs.of == limit.of for theirs in t.lease.limits)]


def left_under(limit: Limit, room: Room, tenants: Sequence[Tenant]) -> int:
    """Return the bytes that a limit still allows beside these tenants."""
    return nominal(room, limit.size) - sum(t.amount for t in counted_against(limit, tenants))


def tightest(room: Room, want: Want) -> Limit:
    """Return the limit under which least is left."""
    others = [tenant for tenant in room.tenants if tenant.lease.id != want.replaces]
    return min(limits_on(room, want), key=lambda limit: left_under(limit, room, others))


def fit(room: Room, want: Want) -> Fit:
    """Return the budget that *want* would get in this room, or the cause for which it gets none."""
    if want.least:
        return _fit_or_less(room, want)
    size = want.size
    limits = limits_on(room, want) if want.limits else ()
    asked = nominal(room, size)
    # A parked job that had outgrown its limit must still be able to come back.
    allowed = min(asked, nominal(room, limits[0].size)) if limits else asked
    if allowed < asked and not (want.returning or shrinks(room, want)):
        return Fit(cause="over_limit", short=room.size)
    if cause := _ruled_out(room, size, asked):
        return Fit(cause=cause, short=room.size)
    others, taken, taken_whole = room.tenants, room.taken, room.taken_whole
    if want.replaces:
        rest = room.with_tenants(t for t in others if t.lease.id != want.replaces)
        others, taken, taken_whole = rest.tenants, rest.taken, rest.taken_whole
    free = room.size - room.outsiders - taken
    certain = free - room.unsettled
    if shrinks(room, want):
        return Fit(asked)

    if limits:
        left = min(left_under(limit, room, others) for limit in limits)
        if left < (allowed if size.share is None else _least(allowed)):
            return Fit(cause="limit_reached", short=allowed - left)
        free = min(free, left + asked - allowed)

    in_the_way = max(1, taken + room.outsiders - room.display)
    if room.reading.mode == "exclusive" and _has_rival(room, others, want):
        return Fit(cause="exclusive", short=in_the_way)
    if taken_whole:
        return Fit(cause="taken_whole", short=in_the_way if size.whole else asked)
    if size.whole:
        if (room.busy and not room.within) or not all(map(is_idle_context, others)):
            return Fit(cause="in_use", short=in_the_way)
        least, asked = LEAST_BUDGET, free
    elif size.share is not None and _shares(room, others) + size.share <= _share_limit(room):
        least = max(_least(asked) - want.slack, min(_least(asked), asked // 2))
    else:
        least = asked
    if free < least:
        return Fit(cause="full", short=least - free)
    budget = asked if asked <= free else free // MiB * MiB
    return Fit(cause="settling") if budget > certain else Fit(budget)


def _fit_or_less(room: Room, want: Want) -> Fit:
    in_full = fit(room, want._replace(least=0))
    if in_full.budget >= want.least:
        return in_full
    at_least = fit(room, want._replace(size=Size(nbytes=want.least), least=0))
    others = [tenant for tenant in room.tenants if tenant.lease.id != want.replaces]
    in_use = sum(tenant.amount for tenant in others if _is_in_use(tenant))
    if want.waits_for_leases and in_use and not _ruled_out(room, Size(), want.least):
        return Fit(cause="in_use", short=in_use)
    if at_least.cause:
        return at_least
    if room.is_clearing or room.unsettled:  # The room is about to become larger.
        return Fit(cause="settling")
    sizes = [room.with_tenants(others).free, nominal(room, want.size)]
    sizes += [left_under(limit, room, others) for limit in limits_on(room, want)]
    return Fit(max(want.least, min(sizes) // MiB * MiB), is_partial=True)


def _is_in_use(tenant: Tenant) -> bool:
    return not (tenant.lasting or tenant.lease.idle_since is not None or is_idle_context(tenant))


def lets_in(want: Want, full: Room, freed: Room) -> bool:
    """Whether the request fits a room once it is freed, and does not while it is full."""
    return bool(fit(full, want).cause) and not fit(freed, want).cause


def shrinks(room: Room, want: Want) -> bool:
    """Whether the asker has this much already. Giving memory back never has to wait."""
    if want.replaces is None or want.size.whole:
        return False
    own = next((t.lease for t in room.tenants if t.lease.id == want.replaces), None)
    return own is not None and nominal(room, want.size) <= own.parts[room.reading.card.uuid].budget


def choose(
    rooms: Mapping[str, Room], fits: Mapping[str, Fit], want: Want, distance: Distance, now: float
) -> list[str]:
    """Return the UUIDs of the best `want.count` rooms in *fits*, in the order for CUDA."""
    if want.least:
        in_full = {uuid: found for uuid, found in fits.items() if not found.is_partial}
        largest = sorted(fits, key=lambda uuid: -fits[uuid].budget)[: want.count]
        if len(in_full) < want.count:
            return [uuid for uuid in fits if uuid in largest]
        fits = in_full

    if want.policy == "order":
        return list(fits)[: want.count]

    if want.preferences:
        places = dict(zip(want.gpus, want.preferences, strict=False))
        order = sorted({places.get(uuid, 0) for uuid in fits})
        groups = ({u: f for u, f in fits.items() if places.get(u, 0) == n} for n in order)
        fits = next((group for group in groups if len(group) >= want.count), fits)

    work = _work(rooms, fits, want, now)

    def preference(uuid: str) -> tuple[bool, float, float, int]:
        room = rooms[uuid]
        shrunk = fits[uuid].budget < nominal(room, want.size) - STRAY
        # Rounded, so that a few stray MiB do not decide.
        emptiness, free = round(room.free / room.size, 2), room.free // GiB
        if want.policy == "pack":
            return shrunk, 0, emptiness, free
        return shrunk, work.get(uuid, 0), -emptiness, -free

    ranked = sorted(fits, key=preference)
    group = ranked[:1] if want.count == 1 else _closest(rooms, ranked, want.count, distance)
    # Collective libraries expect every process to list its GPUs in the same order.
    return [uuid for uuid in fits if uuid in group]


def _work(
    rooms: Mapping[str, Room], uuids: Collection[str], want: Want, now: float
) -> dict[str, float]:
    """Return the sum of the loads on each of these GPUs, or nothing if no work is seen on any."""
    leases = {uuid: [tenant.lease for tenant in rooms[uuid].tenants] for uuid in uuids}
    if not (want.seen_working or any(e.working for found in leases.values() for e in found)):
        return {}
    work = {}
    for uuid, found in leases.items():
        total = 1.0 if uuid in want.seen_working else 0.0
        for lease in found:
            # Jobs that start together would otherwise all go to the GPU that is quiet just now.
            if lease.working or (now - lease.since < _START_UP and not lease.released):
                total += lease.likely_load.while_working if lease.likely_load else 1
        work[uuid] = round(total, 1)
    return work


def _closest(
    rooms: Mapping[str, Room], ranked: Sequence[str], count: int, distance: Distance
) -> list[str]:
    """Find *count* GPUs with the fastest links between them.

    It grows a group from each GPU in turn, since trying every subset of 16 would take seconds.
    """
    rank = {uuid: place for place, uuid in enumerate(ranked)}

    def cost(group: Sequence[str]) -> tuple[int, int, int, int]:
        links = [distance(a, b) for a, b in combinations(group, 2)]
        models = {rooms[uuid].reading.card.name for uuid in group}
        return max(links), sum(links), len(models), sum(rank[uuid] for uuid in group)

    groups = [[seed] for seed in ranked] if count < len(ranked) else [list(ranked)]
    for group in groups:
        while len(group) < count:
            group[:] = min(([*group, uuid] for uuid in ranked if uuid not in group), key=cost)
    return min(groups, key=cost)


def _has_rival(room: Room, tenants: Sequence[Tenant], want: Want) -> bool:
    """Whether another process has a card that is in exclusive mode.

    The clients of one MPS server count as a single process.
    """
    if room.busy or any(t.amount and t.lease.server != (want.server or "none") for t in tenants):
        return True
    return not want.mps and any(process.kind == "service" for process in room.reading.processes)


def _least(asked: int) -> int:
    return max(LEAST_BUDGET, asked - slack(asked))


def is_idle_context(tenant: Tenant) -> bool:
    """Whether a tenant is only the CUDA context that a released session has left."""
    return tenant.lease.released and tenant.amount <= IDLE_CONTEXT


def _shares(room: Room, tenants: Sequence[Tenant]) -> float:
    """Add up the shares of the card that these tenants have claimed."""
    uuid = room.reading.card.uuid
    claims = [t.lease for t in tenants if not t.lease.released]
    return sum(c.size.share or c.parts[uuid].budget / max(1, room.offer) for c in claims)


def _share_limit(room: Room) -> float:
    """Return the most that all the shares in a room may add up to."""
    rounding = 1e-6  # Ten times 0.1 is not 1 in floating point.
    if room.within is None or room.within.size.whole:
        return 1 + rounding
    return (room.within.size.share or room.size / max(1, room.offer)) + rounding
