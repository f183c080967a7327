"""The house rules as `status` and `doctor` show them."""

import math
from dataclasses import dataclass

from .._core.house_rules import covers
from .._core.model import Snapshot
from .._core.policy import Reservation, show_gpus, show_time
from . import PolicyFile


@dataclass(frozen=True)
class ReservationStatus:
    #: The indices of its GPUs. With no users, they are out of service.
    gpus: tuple[int, ...]
    users: tuple[str, ...]
    #: Unix times, or None where none is set.
    start: float | None
    end: float | None
    reason: str
    in_force: bool
    #: How many leases and other processes are on its GPUs, parked jobs included.
    occupants: int


@dataclass(frozen=True)
class PolicyStatus:
    path: str
    #: Why the file is ignored, if it is.
    problem: str | None
    #: In GPUs' worth of memory: for each user, and for some by name. None is no limit.
    limit: float | None
    limits: dict[str, float | None]
    #: Those that are in force or still to come.
    reservations: tuple[ReservationStatus, ...]


def report(file: PolicyFile, snapshot: Snapshot) -> PolicyStatus:
    policy = file.policy
    if policy is None:
        return PolicyStatus(file.path, file.problem, None, {}, ())
    limits = {user: _finite(limit) for user, limit in policy.limits.items()}
    current = (r for r in policy.reservations if snapshot.now < r.end)
    reservations = tuple(_reservation(r, snapshot) for r in sorted(current, key=lambda r: r.start))
    return PolicyStatus(file.path, None, _finite(policy.limit), limits, reservations)


def lines(status: PolicyStatus) -> list[str]:
    """Returns a sentence for each rule."""
    found = []
    if status.limit is not None:
        found.append(f"Each user may hold {show_gpus(status.limit)}.")
    for user, limit in status.limits.items():
        found.append(f"{user} may hold {'any amount' if limit is None else show_gpus(limit)}.")
    for r in status.reservations:
        what = Reservation((), r.users, end=r.end or math.inf, reason=r.reason)
        subject = f"GPU {','.join(map(str, r.gpus))}" if r.gpus else "A GPU that is not seen here"
        since = "" if r.in_force or r.start is None else f"from {show_time(r.start)} "
        text = f"{subject} is {since}{what}."
        if r.in_force and r.gpus and not r.users:
            left = "1 job is" if r.occupants == 1 else f"{r.occupants} jobs are"
            text += f" {left} still there." if r.occupants else " It is empty."
        found.append(text)
    return found


def _reservation(reservation: Reservation, snapshot: Snapshot) -> ReservationStatus:
    cards = [card for card in snapshot.cards if covers(reservation, card)]
    uuids = {card.uuid for card in cards}
    leases = {lease.id for lease in snapshot.leases if uuids.intersection(lease.parts)}
    outsiders = {
        process.pid
        for reading in snapshot.readings
        for process in reading.processes
        if reading.card.uuid in uuids and process.kind == "compute" and not process.lease
    }
    parts = sum(lease.id in leases and lease.parent in leases for lease in snapshot.leases)
    return ReservationStatus(
        tuple(dict.fromkeys(card.index for card in cards)),
        reservation.users,
        _finite(reservation.start),
        _finite(reservation.end),
        reservation.reason,
        in_force=reservation.start <= snapshot.now,
        occupants=len(leases) - parts + len(outsiders),
    )


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
