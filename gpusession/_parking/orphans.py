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
    paused = ordered = _pauses_of(store, found)
    for job in paused.values():
        with suppress(StoreError):
            orders.give(store.folder, job.token or "", Order.RESUME)
    deadline = time.monotonic() + _LAUNCHER_TIMEOUT
    while paused and time.monotonic() < deadline:
        time.sleep(0.02)
        unpause(store)
        paused = {job.id: job for job in store.read(jobs.paused) if job.id in paused}
    for job in paused.values():
        _continue_if_stopped(job)  # As after Ctrl-Z. Its signal would continue it anyway.
        with suppress(StoreError):
            _unlock(store, job)
    # An order that was not taken up would put an enclosing job first in line after its next park.
    for id in ordered.keys() - {job.id for job in found}:
        orders.withdraw(store.folder, ordered[id].token or "", Order.RESUME)


def _pauses_of(store: Store, found: Sequence[Job]) -> dict[int, Job]:
    """Returns, by id, those of these jobs that are paused, and paused jobs that they run inside."""
    from .._os.process_tree import ProcessTree

    pauses = {job.id: job for job in found if job.paused}
    others = [job for job in store.read(jobs.paused) if job.id not in pauses] if found else []
    if others:
        trees = (ProcessTree(job.pid, job.pid_started) for job in found)
        pids = {process.pid for tree in trees for process in tree.members()}
        pauses |= {job.id: job for job in others if any(pid in pids for pid, _ in job.paused or ())}
    return pauses


def _continue_if_stopped(job: Job) -> None:
    from .._os.process_tree import ProcessTree

    for pid, started in job.paused or ():
        ProcessTree(pid, started).resume()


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
