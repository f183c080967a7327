"""A worker that a scheduler keeps between tasks, as Spark does, must not block a GPU for good."""

import os

from .. import _schedulers
from .._caps import console
from .._core import accounting, placement
from .lease import HeldLease

#: Seconds for which the worker must have been idle, and a waiter kept waiting, before it exits.
_GRACE = 3


def exit_if_in_the_way(leftovers: HeldLease, idle_seconds: float, delegate: int | None) -> None:
    """End this worker if the memory that earlier tasks have left keeps a waiter out.

    Only its exit frees a context or TensorFlow's pool. The scheduler starts another worker.
    """
    task, uuids = _schedulers.task(), leftovers.record.parts.keys()
    snapshot, _ = leftovers.machine.glance(uuids)
    # If its own task's process is in line, perhaps for this very memory, that attempt is lost.
    if idle_seconds <= _GRACE and all(w.holder.pid != delegate for w in snapshot.waiters):
        return
    rooms = accounting.rooms(snapshot)
    waiting = [w for w in snapshot.waiters if snapshot.now - w.arrival / 1e9 > _GRACE]
    for uuid in uuids & rooms.keys():
        room = rooms[uuid]
        cleared = room.with_tenants(t for t in room.tenants if not t.lease.released)
        for want in (w.want for w in waiting if uuid in w.want.gpus and not w.stopped):
            blocked = placement.fit(room, want).cause and not placement.fit(cleared, want).cause
            if blocked and _schedulers.task() == task:
                console.say("this Spark worker exits, since memory from an earlier task is needed.")
                os._exit(0)
