"""A scheduler decides where work runs. This turns its decision into the request."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ._core import accounting, placement, visibility
from ._core.model import Snapshot
from ._core.request import Request
from ._core.sizes import Size
from ._host import console
from ._host.machine import Machine
from ._schedulers import slurm, spark
from ._tenure import Tenure
from .errors import InvalidRequestError, NoGpuError, ReselectionError

#: Seconds for which a Spark worker must have been idle, and a waiter kept waiting, before it exits.
_PATIENCE = 3


@contextmanager
def scheduled(machine: Machine, request: Request, *, fresh: bool) -> Iterator[Request]:
    """The request as the scheduler would have it. Errors in the block gain its advice.

    *fresh* is false where no `mem` has a meaning already: in a live session, or under a lease.
    """
    given = spark.assignment(machine.cards) or (
        None if machine.simulated else slurm.assignment(request, fresh=fresh)
    )
    if given is None:
        yield request
        return
    try:
        if given.cards:
            asked = request.devices and visibility.requested(request.devices, machine.cards)
            uuids = tuple(card.uuid for card in given.cards if not asked or card in asked)
            if not uuids:
                raise NoGpuError(f"devices={list(request.devices or ())} are not this task's GPUs.")
            count = len(uuids) if request.count == 1 else request.count
            request = request._replace(devices=uuids, count=count)
        if fresh and request.size.whole and given.share:
            request = request._replace(size=Size(share=given.share))
        largest = max((card.memory or 0 for card in machine.cards), default=0)
        share = request.size.share or (request.size.nbytes or 0) / (largest or 2**63)
        if given.most < 1 and share > given.most + 1e-6:
            raise NoGpuError(f"{request} is more than this job's {given.most:.0%} of one.")
        yield request
    except (InvalidRequestError, NoGpuError, ReselectionError) as error:
        reused = isinstance(error, ReselectionError) and given.cards
        if given.advice not in error.fix:
            error.fix = spark.REUSE if reused else f"{error.fix} {given.advice}".lstrip()
        raise


class IdleWorker:
    """Ends a Spark worker that is not computing, if what it still holds keeps a request waiting.

    Only its exit frees a context or TensorFlow's pool. Spark starts another when it needs one.
    """

    def __init__(self, leftovers: Tenure) -> None:
        self._leftovers = leftovers
        self._busy_at = time.monotonic()

    def __call__(self) -> None:
        self._leftovers.upkeep()
        attempt = spark.attempt()
        if attempt is not None:
            self._busy_at = time.monotonic()
        snapshot, _ = self._leftovers.machine.glance(self._leftovers.lease.parts)
        # If its own task's process is in line, perhaps for this very memory, that attempt is lost.
        stuck = any(waiter.holder.pid == spark.delegate for waiter in snapshot.waiters)
        if (stuck or time.monotonic() - self._busy_at > _PATIENCE) and self._in_the_way(snapshot):
            console.say("this Spark worker exits, since memory from an earlier task is needed.")
            if spark.attempt() == attempt:
                os._exit(0)

    def _in_the_way(self, snapshot: Snapshot) -> bool:
        rooms = accounting.rooms(snapshot)
        waiting = [w for w in snapshot.waiters if snapshot.now - w.arrival / 1e9 > _PATIENCE]
        for uuid in self._leftovers.lease.parts.keys() & rooms.keys():
            room = rooms[uuid]
            cleared = replace(room, tenants=tuple(t for t in room.tenants if not t.lease.idle))
            for want in (w.want for w in waiting if uuid in w.want.gpus and not w.stopped):
                if placement.fit(room, want).cause and not placement.fit(cleared, want).cause:
                    return True
        return False
