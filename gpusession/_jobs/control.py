"""Looking after submitted jobs from outside: their runner, `wait` and `cancel`."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from .. import _schedulers
from .._caps import console
from .._claim.pin import unpinned
from .._gpu.machine import ledger_location
from .._history import jobs, queues
from .._history.folder import JOB_VARIABLE, StoreError, open_private
from .._history.jobs import Job
from .._history.queues import Queue
from .._history.store import Database, Store, update
from .._os.descriptors import Descriptor
from ..errors import IncompatibleError
from .child import Child
from .spec import OPTIONS

_UNFINISHED = "SELECT id, batch FROM jobs WHERE ended IS NULL"


def this_queue() -> Queue:
    if sys.platform == "win32":
        raise IncompatibleError(
            "The job queue does not work on Windows, since its runner has to fork.",
            fix="Start each job with `gpusession run`, or use WSL.",
        )
    return Queue(ledger_location().path, _schedulers.allocation())


def take_runner_lock(store: Store, queue: Queue) -> Descriptor | None:
    """None if a runner has it."""
    with store.folder.errors():
        while not queue.has_runner(store.folder):
            lock = open_private(queue.file(store.folder, "lock"), os.O_RDWR)
            if lock.try_lock():
                return lock
            lock.close()  # Someone is only testing it, or has just taken it.
            time.sleep(0.002)
    return None


def ensure_runner(store: Store, queue: Queue) -> None:
    """The runner is handed the lock, so the queue never looks stalled while Python starts."""
    try:
        if (lock := take_runner_lock(store, queue)) is None:
            queue.wake_runner(store.folder)
            return
        env = {name: value for name, value in unpinned(os.environ).items() if name != JOB_VARIABLE}
        flags = os.O_WRONLY | os.O_TRUNC | os.O_APPEND
        with open_private(queue.file(store.folder, "log"), flags) as log:
            # It is left to run by itself, so that it is no descendant of a job that submits.
            Child.python(
                "runner",
                [store.folder.path, *queue, lock.fd],
                orphan=True,
                env=env,
                cwd="/",
                stdout=log.fd,
                stderr=log.fd,
                pass_fds=[lock.fd],
            ).wait(None)
        lock.drop()
    except (OSError, StoreError) as error:
        console.say(f"the jobs are queued, but their runner cannot start: {error}")


def wait(store: Store, ids: Sequence[int]) -> list[Job]:
    """Gives the jobs as they have ended; or as they are, if their queue cannot be started."""
    queue = this_queue()
    ids = ids or store.read(lambda db: _not_waited_for(db, queue))
    left = {job.id for job in store.read(lambda db: jobs.by_ids(db, ids)) if not job.ended}
    began = time.monotonic()
    while True:
        left -= jobs.notice_lost(store).keys()
        unfinished = dict(store.read(lambda db: db.execute(_UNFINISHED).fetchall()))
        left &= unfinished.keys()
        unreachable = []
        if not queue.has_runner(store.folder) and _need_a_later_release(store, left):
            unreachable.append(
                "Some of these jobs have options of a later release. Use its `wait`."
            )
        for stalled, count in queues.stalled(store).items():
            # A runner has the GPUs of the Slurm job that starts it, so only that job may do so.
            if stalled.allocation == queue.allocation:
                ensure_runner(store, stalled)
            elif any(
                _queue_of(store, batch) == stalled for batch in {unfinished[id] for id in left}
            ):
                unreachable.append(queues.describe_stall(stalled, count))
        if not left or unreachable:
            break
        time.sleep(min(0.02 + (time.monotonic() - began) / 50, 1))
    for text in unreachable:
        console.say(text)
    found = store.read(lambda db: jobs.by_ids(db, ids))
    with suppress(StoreError):
        if found:
            store.write(
                lambda db: [update(db, {"waited_for": True}, "id = ? AND ended", id) for id in ids]
            )
    return found


def cancel(store: Store, ids: Sequence[int] | None) -> list[Job]:
    """With None, all that were submitted. Gives those that had ended already."""
    jobs.notice_lost(store)

    def mark(db: Database) -> list[Job]:
        everything = "ended IS NULL AND kind = 'submit'"
        found = jobs.where(db, everything) if ids is None else jobs.by_ids(db, ids)
        for job in (job for job in found if not job.ended):
            fields: dict[str, object] = {"cancel_asked": int(time.time()), "waited_for": True}
            if job.state == "queued":
                fields |= {"state": "cancelled", "ended": time.time(), "note": None}
            update(db, fields, "id = ?", job.id)
        return found

    try:
        found = store.write(mark) if store.exists() else store.read(mark)
    except StoreError:
        # A job that is filling the disk must still be stoppable.
        running = store.read(
            lambda db: jobs.by_ids(db, ids) if ids else jobs.where(db, f"{jobs.LIVE} AND batch")
        )
        _end([job for job in running if not job.ended])
        raise
    for queue in {_queue_of(store, batch) for batch in {job.batch for job in found}}:
        queue and queue.wake_runner(store.folder)
    live = [job for job in found if not job.ended and job.state != "queued"]
    _end(live)
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline and any(store.folder.is_alive(job.token) for job in live):
        time.sleep(0.02)  # Until their supervisors have recorded it.
    jobs.notice_lost(store)
    return [job for job in found if job.ended]


def _end(live: Sequence[Job]) -> None:
    from .family import Family, end_all

    families = {job.id: Family(job.pid, job.pid_started, job.token) for job in live}
    for job in live:
        if job.state == "parked":  # Its handlers might call CUDA.
            families[job.id].kill()
    end_all(list(families.values()))


def _need_a_later_release(store: Store, ids: set[int]) -> bool:
    queued = store.read(lambda db: jobs.where(db, "state = 'queued'"))
    return any(job.id in ids and (job.options or {}).keys() - set(OPTIONS) for job in queued)


def _queue_of(store: Store, batch: int | None) -> Queue | None:
    return store.read(lambda db: queues.batch(db, batch)).queue if batch else None


def _not_waited_for(db: Database, queue: Queue) -> list[int]:
    """Like a shell's `wait`, it covers a job that failed before it was called."""
    rows = db.execute(
        "SELECT id, batch FROM jobs WHERE batch IS NOT NULL AND NOT waited_for AND token IS NOT ?",
        [os.path.basename(os.environ.get(JOB_VARIABLE, "?"))],  # A job cannot wait for itself.
    ).fetchall()
    ours = {
        batch for batch in {batch for _, batch in rows} if queues.batch(db, batch).queue == queue
    }
    return sorted(id for id, batch in rows if batch in ours)
