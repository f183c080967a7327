"""What a request that is admitted by load has to know. Only "auto" and low requests are."""

import time
from contextlib import suppress

from .._core import load
from .._core.model import Want
from .._core.request import Identity
from .._gpu.machine import Machine
from .._os.native import system
from .._store import memory_samples
from .._store.database import Database, Store
from .._store.folder import StoreError

#: Seconds. A process that has worked this recently counts as working.
_RECENTLY = 3


def with_load(want: Want, machine: Machine, identity: Identity | None) -> Want:
    """Adds the load that the job has had before, and the GPUs where others are seen working."""
    if identity:
        with suppress(StoreError):
            want = Store(timeout=2).read(lambda db: _with_earlier_load(want, db, identity))
    return want._replace(seen_working=_unpublished_work(want, machine))


def _with_earlier_load(want: Want, db: Database, identity: Identity) -> Want:
    earlier = memory_samples.load_of(db, identity)
    if earlier and not memory_samples.has_load_with_these_arguments(db, identity):
        return want._replace(guessed_load=earlier)
    return want._replace(load=earlier)


def _unpublished_work(want: Want, machine: Machine) -> tuple[str, ...]:
    """Samples only what no lease tells: outsiders, and the leases of earlier releases."""
    snapshot, _ = machine.glance(want.gpus)
    told = {
        lease.id
        for lease in snapshot.leases
        if lease.working is not None
        or (lease.auto and not want.low and lease.holder and lease.holder.uid == system.uid())
    }
    found = []
    for reading in snapshot.readings:
        pids = [p.pid for p in load.rivals(snapshot, reading) if p.lease not in told]
        if pids and reading.itemised and reading.card.uuid in want.gpus:
            shares = machine.gpus.working(reading.card, time.time() - _RECENTLY) or {}
            if any(shares.get(pid) for pid in pids):
                found.append(reading.card.uuid)
    return tuple(found)
