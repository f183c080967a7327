"""``gpusession park`` and ``gpusession resume``. The job's own launcher does the work."""

import os
import sys
import time

from .._claim.pin import unpinned
from .._core.lifecycle import ACTIVE, Kind, State
from .._ledger.ledger import Ledger
from .._os import helper
from .._os.files import Location
from .._store import jobs
from .._store.database import Store
from .._store.jobs import Job
from .._store.lost import notice_lost
from ..errors import IncompatibleError, InvalidRequestError
from . import orders
from .orders import Order

#: Seconds in which a launcher takes an order up, unless it is stopped or gone.
_LAUNCHER_TIMEOUT = 10
#: Seconds for which `resume` waits for memory that is on its way back.
_RESTORE_TIMEOUT = 60


def park(store: Store, id: int) -> str | None:
    """Blocks until the job's room is free. Returns the reason if the job was not parked."""
    job = _active_job(store, id)
    token, deadline = job.token or "", time.monotonic() + _LAUNCHER_TIMEOUT
    orders.give(store.folder, token, Order.PARK)
    while (order := orders.read(store.folder, token)) is Order.PARK and not job.ended:
        if job.state is State.PARKED and _has_left(job):
            return None
        if not orders.has_someone_in_charge(store.folder, token) and time.monotonic() > deadline:
            orders.withdraw(store.folder, token)
            return "Its launcher does not answer: that has been stopped or killed."
        time.sleep(0.05)
        job = _read(store, id)
    job = _read(store, id)
    if job.state not in ACTIVE:
        return "It has ended." if job.ended else "It has been queued again."
    if order is Order.RESUME or job.state is State.PARKED or not job.note:
        return "`gpusession resume` was called for it meanwhile."
    return job.note


def resume(store: Store, id: int) -> tuple[Job, bool]:
    """Blocks until the job runs or stands first in line.

    Returns the job as it is then, and whether someone is still bringing it back.
    """
    job = _active_job(store, id)
    token, deadline = job.token or "", time.monotonic() + 3
    if not job.parking:
        orders.withdraw(store.folder, token)
        return job, False
    orders.give(store.folder, token, Order.RESUME)
    if lock := orders.take_charge(store.folder, token):  # Its launcher has died.
        arguments, env = [store.folder.path, id], unpinned(os.environ)
        helper.start_detached("_parking.rescuer_main", arguments, env=env, fds=[lock.fd])
        lock.drop()
    # If a job ends as soon as it is back, its launcher lets go of it before it records the end.
    last_in_charge = time.monotonic()
    while job.parking and not job.ended:
        now = time.monotonic()
        if orders.has_someone_in_charge(store.folder, token):
            last_in_charge = now
            if now > deadline + (0 if _has_left(job) else _RESTORE_TIMEOUT):
                return _read(store, id), True
        elif now > last_in_charge + _LAUNCHER_TIMEOUT:
            break
        time.sleep(0.05)
        job = _read(store, id)
    return _read(store, id), False


def _active_job(store: Store, id: int) -> Job:
    if sys.platform != "linux":
        raise IncompatibleError("Parking needs Linux.")
    job = _read(store, id)
    if job.kind is Kind.SESSION:
        raise InvalidRequestError(
            f"Job {id} is a session inside a program, which has no launcher to park it.",
            fix="Start it with `gpusession run`, or in a notebook pass park_after to acquire().",
        )
    if job.state not in ACTIVE:
        raise InvalidRequestError(f"Job {id} is not running. Its state is {job.state}.")
    return job


def _read(store: Store, id: int) -> Job:
    notice_lost(store)
    return store.read(lambda db: jobs.by_ids(db, [id]))[0]


def _has_left(job: Job) -> bool:
    """Returns whether the ledger shows the job's room as free."""
    if not job.parking:
        return False
    leases = Ledger(Location(job.parking["ledger"])).read(()).leases
    return any(lease.id == job.parking["lease"] and lease.parked for lease in leases)
