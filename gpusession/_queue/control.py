"""``gpusession wait`` and ``gpusession cancel``."""

import os
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from .. import _attention, _schedulers
from .._boot._gpusession_reports import JOB_VARIABLE
from .._caps import console
from .._core.choice import Choice
from .._core.lifecycle import ACTIVE, State
from .._core.text import inert
from .._gpu.machine import ledger_location
from .._launch.spec import STORED_OPTIONS
from .._os.process_tree import ProcessTree, end_all
from .._parking import orphans
from .._store import jobs, notifications, queues, transitions
from .._store.database import Database, Store
from .._store.folder import StoreError
from .._store.jobs import Job
from .._store.lost import notice_lost
from .._store.queues import Batch, Queue
from ..errors import IncompatibleError, InvalidRequestError
from . import runner_lock

#: `wait` gives up on a queue whose runner has died of an error this many times in a row.
_MOST_CRASHES = 3
#: Seconds that `wait` gives a `--notify` command. There is a limit, since that may itself wait.
_NOTIFY_TIMEOUT = 30


def this_queue() -> Queue:
    if sys.platform == "win32":
        raise IncompatibleError(
            "The job queue does not work on Windows, since its runner has to fork.",
            fix="Start each job with `gpusession run`, or use WSL.",
        )
    return Queue(ledger_location().path, _schedulers.allocation())


def choose(db: Database, choice: Choice) -> list[Job]:
    """Returns the chosen jobs for a command that is to act on them, and so needs at least one."""
    found = jobs.chosen(db, choice)
    if not found:
        raise InvalidRequestError(f"No job matches {choice}.", fix="See `gpusession history`.")
    return found


def wait(store: Store, choice: Choice, show_progress: Callable[[Sequence[int]], None]) -> list[Job]:
    """Blocks until these jobs have ended or cannot be started, and returns them as they are then.

    With an empty choice it covers, like a shell's `wait`, every job that has not been waited for.
    *show_progress* is called with their ids after each look.
    """
    queue = this_queue()
    own_token = os.path.basename(os.environ.get(JOB_VARIABLE, "?"))  # A job may call `wait`.
    if choice:
        chosen = store.read(lambda db: choose(db, choice))
        ids = [job.id for job in chosen if job.token != own_token]
    else:
        ids = store.read(lambda db: queues.not_waited_for(db, queue, but_token=own_token))
    left = set(ids)
    keeper, began = _RunnerKeeper(store, queue), time.monotonic()
    said: set[str] = set()
    while True:
        left -= notice_lost(store).keys()
        batch_of = store.read(jobs.batches_of_unfinished)
        left &= batch_of.keys()
        obstacles = keeper.revive({batch_of[id] for id in left})
        if not left:
            break
        for notice in [*obstacles, *_attention.about_jobs(store)]:
            if notice not in said:
                said.add(notice)
                console.say(notice)
        if obstacles:
            break
        show_progress(ids)
        time.sleep(min(0.02 + (time.monotonic() - began) / 50, 1))
    found = store.read(lambda db: jobs.by_ids(db, ids))
    if found:
        with suppress(StoreError):
            store.write(lambda db: transitions.mark_waited_for(db, ids))
    _wait_for_notifications(store, queue, {job.origin for job in found} if choice else None)
    return found


def _wait_for_notifications(
    store: Store, queue: Queue, origins: Collection[int | None] | None
) -> None:
    """Waits for those of these origins, or with None for all that are due.

    At the end of a Slurm job, whatever still runs after `wait` is killed.
    """
    deadline = time.monotonic() + _NOTIFY_TIMEOUT
    if notifications.unattended(store):
        runner_lock.ensure_runner(store, queue)
    while time.monotonic() < deadline:
        due = {found.origin for found in store.read(notifications.pending) if found.is_due}
        if not (due if origins is None else due.intersection(origins)):
            break
        time.sleep(0.05)
    for notice in _attention.about_notifications(store):
        console.say(notice)


class _RunnerKeeper:
    """Starts the runners of stalled queues again, for as long as `wait` lasts."""

    def __init__(self, store: Store, own: Queue) -> None:
        self._store, self._own = store, own
        #: For each queue whose runner we have started, how many in a row have died of an error.
        self._crashes: dict[Queue, int] = {}

    def revive(self, awaited_batches: Collection[int | None]) -> list[str]:
        """Returns the reasons, if there are any, why jobs of these batches cannot be started."""
        stalled = queues.stalled(self._store)
        if not stalled:
            return []
        awaited: list[Batch] = self._store.read(
            lambda db: [queues.batch(db, id) for id in awaited_batches if id]
        )
        obstacles = []
        if any(b.queue in stalled and b.options.keys() - STORED_OPTIONS for b in awaited):
            obstacles.append("Some of these jobs have options of a later release. Use its `wait`.")
        for queue, count in stalled.items():
            # A runner has the GPUs of the Slurm job that starts it, so only that job may do so.
            if queue.allocation == self._own.allocation:
                obstacle = self._restart(queue)
            else:
                obstacle = _attention.describe_stall(queue, count)
            if obstacle and any(batch.queue == queue for batch in awaited):
                obstacles.append(obstacle)
        return obstacles

    def _restart(self, queue: Queue) -> str | None:
        error = runner_lock.last_error(self._store, queue) if queue in self._crashes else None
        self._crashes[queue] = self._crashes[queue] + 1 if error else 0
        if error and self._crashes[queue] >= _MOST_CRASHES:
            log = queue.file(self._store.folder, "log")
            return f"Your queue's runner keeps failing: {inert(error, None)} See {log}."
        runner_lock.ensure_runner(self._store, queue)
        return None


def cancel(store: Store, choice: Choice | None) -> list[Job]:
    """Ends these jobs, or with None all submitted ones. Returns those that had ended already."""
    notice_lost(store)

    def find(db: Database) -> list[Job]:
        return jobs.unfinished_submitted(db) if choice is None else choose(db, choice)

    def mark(db: Database) -> list[Job]:
        chosen = find(db)
        transitions.request_cancel(db, chosen, time.time())
        return chosen

    try:
        found = store.write(mark) if store.exists() else store.read(find)
    except StoreError:  # A job that is filling the disk must still be stoppable.
        _end_processes([job for job in store.read(find) if job.state in ACTIVE])
        raise
    batches = {job.batch for job in found if job.batch}
    for queue in store.read(lambda db: {queues.batch(db, id).queue for id in batches}):
        queue.wake_runner(store.folder)

    # A `run` that waits for another attempt is queued, but has a process. So may a job that an
    # earlier release has taken for lost.
    active = [job for job in found if job.state in ACTIVE]
    waiting = [job for job in found if job.state is State.QUEUED and job.pid and not job.batch]
    lost = [job for job in found if job.state is State.LOST and job.argv]
    orphans.unpause_before_signal(store, active)
    _end_processes([*active, *waiting, *lost])
    for job in active:  # If its launcher is dead, nothing else tells that it has run until now.
        store.folder.touch(job.token)
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline and any(store.folder.is_alive(job.token) for job in active):
        time.sleep(0.02)  # Until their launchers have recorded it.
    notice_lost(store)
    return [job for job in found if job.ended]


def _end_processes(found: Sequence[Job]) -> None:
    trees = []
    for job in found:
        trees.append(ProcessTree(job.pid, job.pid_started, job.token))
        if job.state is State.PARKED:  # Its signal handlers might call CUDA.
            trees[-1].kill()
    end_all(trees)
