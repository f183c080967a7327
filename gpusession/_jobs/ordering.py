"""``gpusession park`` and ``gpusession resume``. The job's own launcher does the work."""

import os
import subprocess
import sys
import time

from .._claim.pin import unpinned
from .._history import jobs, orders
from .._history.folder import JOB_VARIABLE
from .._history.jobs import Job
from .._history.store import Store
from .._ledger.ledger import Ledger
from .._os.files import Location
from ..errors import IncompatibleError, InvalidRequestError
from .child import Child

#: Seconds in which a launcher takes an order up, unless it is stopped or gone.
_TO_HEAR = 10
#: Seconds for which `resume` waits for memory that is on its way back.
_TO_RESTORE = 60


def park(store: Store, id: int) -> str | None:
    """It returns once the room is free. Gives the reason if the job was not parked."""
    job = _running(store, id)
    token, deadline = job.token or "", time.monotonic() + _TO_HEAR
    orders.give(store.folder, token, orders.PARK)
    while orders.read(store.folder, token) == orders.PARK and not job.ended:
        if job.state == "parked" and _has_left(job):
            return None
        if not orders.is_in_hand(store.folder, token) and time.monotonic() > deadline:
            orders.withdraw(store.folder, token)
            return "Its launcher does not answer: that has been stopped or killed."
        time.sleep(0.05)
        job = _read(store, id)
    job = _read(store, id)
    return "It has ended." if job.ended else job.note or "It was resumed meanwhile."


def resume(store: Store, id: int) -> Job:
    """It returns once the job runs, or stands first in line. Gives the job as it is then."""
    job = _running(store, id)
    token, deadline = job.token or "", time.monotonic() + 3
    if not job.parking:
        orders.withdraw(store.folder, token)
        return job
    orders.give(store.folder, token, orders.RESUME)
    if lock := orders.take_charge(store.folder, token):
        arguments = [store.folder.path, id, lock.fd]
        env = {name: value for name, value in unpinned(os.environ).items() if name != JOB_VARIABLE}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        Child.python("parking", arguments, orphan=True, env=env, pass_fds=[lock.fd], **quiet).wait(
            None
        )
        lock.drop()
    while job.parking and not job.ended and orders.is_in_hand(store.folder, token):
        if time.monotonic() > deadline + (0 if _has_left(job) else _TO_RESTORE):
            break
        time.sleep(0.05)
        job = _read(store, id)
    return _read(store, id)


def _running(store: Store, id: int) -> Job:
    if sys.platform != "linux":
        raise IncompatibleError("Parking needs Linux.")
    job = _read(store, id)
    if job.kind == "session":
        raise InvalidRequestError(
            f"Job {id} is a session inside a program, which has no launcher to park it.",
            fix="Start it with `gpusession run`, or in a notebook pass park_after to acquire().",
        )
    if job.state not in ("running", "parked"):
        raise InvalidRequestError(f"Job {id} is not running. Its state is {job.state}.")
    return job


def _read(store: Store, id: int) -> Job:
    jobs.notice_lost(store)
    return store.read(lambda db: jobs.by_ids(db, [id]))[0]


def _has_left(job: Job) -> bool:
    """Whether the ledger has its room as free."""
    parking = job.parking or {}
    leases = Ledger(Location(parking["ledger"])).read(()).leases if parking else ()
    return any(lease.id == parking["lease"] and lease.parked for lease in leases)
