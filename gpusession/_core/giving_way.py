"""Which leases are parked, so that a waiter gets in."""

from collections.abc import Mapping, Sequence
from itertools import combinations, islice

from .accounting import Room, Tenant
from .model import Want
from .placement import fit

#: With very many small jobs, the largest are taken rather than the best of every combination.
_MOST_TRIED = 200


def to_park(rooms: Mapping[str, Room], want: Want) -> dict[str, list[str]]:
    """Choose the leases to park so that *want* fits, and return their ids by the GPU's UUID.

    The result is empty if parking would not help.
    """
    found = {uuid: tenants for uuid in rooms if (tenants := _fewest(rooms[uuid], want)) is not None}
    best = sorted(found, key=lambda uuid: _cost(found[uuid]))[: want.count]
    if len(best) < want.count or not any(found[uuid] for uuid in best):
        return {}
    return {uuid: [tenant.lease.id for tenant in found[uuid]] for uuid in best}


def _fewest(room: Room, want: Want) -> Sequence[Tenant] | None:
    """Find the cheapest group whose parking lets *want* in, or None if there is none."""
    able = sorted((t for t in room.tenants if _gives_way(t, want)), key=lambda t: -t.amount)
    leaving = [tenant for tenant in able if tenant.lease.is_leaving]
    others = [tenant for tenant in able if not tenant.lease.is_leaving]

    def lets_in(group: Sequence[Tenant]) -> bool:
        gone = {tenant.lease.id for tenant in [*leaving, *group]}
        staying = (tenant for tenant in room.tenants if tenant.lease.id not in gone)
        return not fit(room.with_tenants(staying), want).cause

    count = next((n for n in range(len(others) + 1) if lets_in(others[:n])), None)
    if count is None:
        return None
    groups = islice(combinations(others, count), _MOST_TRIED)
    return [*leaving, *next(filter(lets_in, sorted(groups, key=_cost)))]


def _gives_way(tenant: Tenant, want: Want) -> bool:
    lease = tenant.lease
    if not lease.offer or lease.offer.when == "later" or lease.id in (want.owner, want.replaces):
        return False
    return not (lease.low and want.low)


def _cost(group: Sequence[Tenant]) -> tuple[int, int, int]:
    """Rank a group: the fewest first, then notebooks before jobs, then the quickest to move."""
    new = [tenant for tenant in group if not tenant.lease.is_leaving]
    return len(new), sum(t.lease.low for t in new), sum(t.used or t.amount for t in new)
