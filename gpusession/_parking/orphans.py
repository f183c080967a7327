"""Paused jobs, for those who are not their launchers."""

import time
from collections.abc import Sequence
from contextlib import suppress

from .._os import processes
from .._store import jobs, transitions
from .._store.database import Store
from .._store.folder import StoreError
from .._store.jobs import Job
from . import orders
from .orders import Order

#: Seconds for which a launcher is given to unlock its job. It may be stopped.
_LAUNCHER_TIMEOUT = 2


def unpause(store: Store) -> None:
    """Lets every job go on that is paused and whose launcher has died."""
    for job in store.read(jobs.paused):
        with suppress(StoreError):
            if lock := orders.take_charge(store.folder, job.token or ""):
                with lock:
                    _unlock(store, job)


def unpause_before_signal(store: Store, found: Sequence[Job]) -> None:
    """Blocks until these cancelled jobs are unlocked. A locked job cannot run a signal handler."""
    paused = {job.id: job for job in found if job.paused}
    for job in paused.values():
        with suppress(StoreError):
            orders.give(store.folder, job.token or "", Order.RESUME)
    deadline = time.monotonic() + _LAUNCHER_TIMEOUT
    while paused and time.monotonic() < deadline:
        time.sleep(0.02)
        unpause(store)
        paused = {job.id: job for job in store.read(jobs.paused) if job.id in paused}
    for job in paused.values():
        with suppress(StoreError):
            _unlock(store, job)


def _unlock(store: Store, job: Job) -> None:
    from .._os.process_tree import ProcessTree
    from . import driver

    # Its launcher may have ended the pause, and even begun to park it, since *job* was read.
    current = store.read(lambda db: jobs.get(db, job.key))
    if current and current.paused:
        alive = [pid for pid, started in current.paused if not ProcessTree(pid, started).is_gone()]
        if any(processes.stat(pid).stopped for pid in alive):
            return  # It cannot be unlocked now, so the record stays for a later try.
        driver.unlock_all(alive)
        store.write(lambda db: transitions.unpause(db, job.key, time.time()))
