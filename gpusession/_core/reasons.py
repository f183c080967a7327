"""Why a GPU was passed over, in words. Errors and the waiting message both print these."""

from collections.abc import Iterable, Mapping

from .accounting import STRAY, Room, Tenant
from .model import Card, Holder, Reason, Want
from .placement import Fit, counted_against, limits_on, nominal, tightest
from .sizes import LEAST_BUDGET, show
from .text import inert

_MOST_NAMED = 4


def passed_over(card: Card, cause: str, detail: str) -> Reason:
    return Reason(card.index, card.uuid, cause, detail)


def who(holder: Holder | None) -> str:
    """Name a holder by its user, label and PID."""
    if holder is None:
        return "a holder whose ledger entry cannot be read"
    label = f' "{inert(holder.label)[:40]}"' if holder.label else ""
    return f"{holder.user}{label} (pid {holder.pid})"


def held_by(rooms: Iterable[Room]) -> str:
    """Name the newest holders, without the figures that change from one moment to the next."""
    leases = {t.lease.id: t.lease for room in rooms for t in room.tenants}
    names = [who(lease.holder) for lease in sorted(leases.values(), key=lambda e: -e.since)]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f"held by {', '.join(names[:_MOST_NAMED]) or 'processes without a lease'}{more}"


def explain(rooms: Mapping[str, Room], fits: Mapping[str, Fit], want: Want) -> list[Reason]:
    """Give the reason for each GPU on which a request was refused."""
    explained = []
    for uuid, found in fits.items():
        room, cause = rooms[uuid], found.cause or "count"
        if found.detail:
            explained.append(passed_over(room.reading.card, cause, found.detail))
        else:
            explained.append(reason(room, cause, want))
    return explained


def rules_of(rooms: Mapping[str, Room], fits: Mapping[str, Fit]) -> str:
    """Say, each once and with its GPUs, which rules keep a request waiting."""
    gpus: dict[str, list[str]] = {}
    for uuid, found in fits.items():
        if found.detail:
            gpus.setdefault(found.detail, []).append(str(rooms[uuid].reading.card.index))
    return "; ".join(f"GPU {','.join(indices)}: {detail}" for detail, indices in gpus.items())


def reason(room: Room, cause: str, want: Want) -> Reason:
    """Put one *cause* of a refusal into words, with the room's figures."""
    asked = nominal(room, want.awaited)
    others = [t for t in room.tenants if t.lease.id != want.replaces]
    if cause == "over_limit":
        return passed_over(room.reading.card, cause, str(limits_on(room, want)[0]))
    if cause == "limit_reached":
        limit = tightest(room, want)
        own = ", ".join(_named(counted_against(limit, others)))
        return passed_over(room.reading.card, cause, f"{limit}, which is held by {own}")
    free = max(0, room.size - room.outsiders - sum(t.amount for t in others))
    holders = ", ".join(_holders(room, others))
    has = "the inherited lease has" if room.within else "it offers"
    screen = f" beside the display's {show(room.display)}" if room.display > STRAY else ""
    details = {
        "prohibited": "its compute mode is PROHIBITED",
        "share_too_small": f"that is {show(asked)} here, and a budget must be at least "
        f"{show(LEAST_BUDGET)} since it includes the CUDA context",
        "too_small": f"{has} only {show(min(room.size, room.offer))}{screen}",
        "exclusive": f"it is in EXCLUSIVE_PROCESS mode, and used by {holders}",
        "taken_whole": f"claimed whole by {holders}",
        "in_use": f"in use by {holders}",
        "full": f"{show(free)} free, {show(asked)} needed; held by {holders}",
        "settling": "the driver is still freeing the memory of a job that has ended",
        "yielding": "a request of normal priority may be about to follow",
        "queue": "kept for a request that is earlier in line",
        "count": f"it has room, but {want.count} GPUs are needed together",
    }
    return passed_over(room.reading.card, cause, details[cause])


def _state(tenant: Tenant) -> str:
    if tenant.promised:
        return " (earlier in line)"
    if tenant.lease.is_leaving:
        return " (being parked)"
    if tenant.lease.idle_since is not None:
        return " (idle)"
    return " left after release" if tenant.lease.released else ""


def _named(tenants: list[Tenant]) -> list[str]:
    largest = sorted(tenants, key=lambda t: -t.amount)
    named = [f"{who(t.lease.holder)} {show(t.amount)}{_state(t)}" for t in largest[:_MOST_NAMED]]
    if len(largest) > _MOST_NAMED:
        named.append(f"{len(largest) - _MOST_NAMED} more")
    return named


def _holders(room: Room, tenants: list[Tenant]) -> list[str]:
    named = _named(tenants)
    if room.within and room.outsiders:
        named.append(f"the lease's own holder {show(room.outsiders)}")
    elif room.busy:
        pids = [p.pid for p in room.reading.processes if p.kind == "compute" and not p.lease]
        listed = ", ".join(map(str, pids[:_MOST_NAMED])) if room.reading.itemised else ""
        which = f" (pid {listed})" if listed else ""
        named.append(f"processes without a lease{which} {show(room.outsiders - room.display)}")
    if room.display > STRAY:
        named.append(f"the {'system' if room.reading.unified else 'display'} {show(room.display)}")
    return named or ["the driver"]
