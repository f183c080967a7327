"""When a worker has to leave: for a waiter, or at low priority for a neighbour that works."""

import time
from collections.abc import Iterable, Iterator

from ..._core import load
from ..._core.model import Lease, Process, Snapshot, Waiter
from ..._gpu.machine import Machine

#: Seconds. A process that has worked this recently counts as working.
_RECENTLY = 1


def must_leave(machine: Machine, lease_id: str) -> bool:
    """Returns whether the worker with this lease is in somebody's way now."""
    contents = machine.ledger.read(machine.uuids)
    lease = next((lease for lease in contents.leases if lease.id == lease_id), None)
    if lease is None or lease.parent:
        return False
    waiters = tuple(_to_give_way_to(lease, contents.waiters))
    if not (waiters or lease.low):  # The usual case needs no reading of the GPUs.
        return False
    snapshot, _ = machine.glance(lease.parts)
    if load.is_in_a_waiters_way(snapshot._replace(waiters=waiters), lease):
        return True
    working = list(_working_rivals(machine, snapshot, lease)) if lease.low else []
    return load.pause_for(snapshot, lease, working) is not None


def _to_give_way_to(lease: Lease, waiters: Iterable[Waiter]) -> Iterator[Waiter]:
    """Yields those of the lease's priority or above that are not of its own cluster, as normal."""
    cluster = lease.holder and (lease.holder.uid, lease.holder.label)
    for waiter in waiters:
        is_own = (waiter.holder.uid, waiter.holder.label) == cluster
        if not is_own and (lease.low or not waiter.want.low):
            yield waiter._replace(want=waiter.want._replace(low=False))


def _working_rivals(machine: Machine, snapshot: Snapshot, lease: Lease) -> Iterator[Process]:
    says_so = {other.id for other in snapshot.leases if other.working}
    for reading in snapshot.readings:
        rivals = load.rivals(snapshot, reading) if reading.itemised else []
        if rivals and reading.card.uuid in lease.parts:
            shares = machine.gpus.working(reading.card, time.time() - _RECENTLY) or {}
            yield from (p for p in rivals if p.lease in says_so or shares.get(p.pid))
