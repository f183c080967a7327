"""``gpusession edit``: changing jobs that have not started.

An edit moves its jobs to new batches in one transaction. A supervisor that already waits for one of
them finds that out in the transaction that would start it. So a job starts either before the edit,
which then says so, or with all of it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._core.choice import Choice
from .._launch.spec import TOO_NEW
from .._store import queues, transitions
from .._store.database import Database, Store
from .._store.jobs import Job
from .._store.queues import Batch, Queue
from . import settings
from .control import choose, this_queue
from .runner_lock import ensure_runner
from .settings import RequestChecker, merge_options, parse_options


class Edit(NamedTuple):
    options: Mapping[str, Any]
    next: bool = False
    #: None leaves the jobs held or not, as they are.
    held: bool | None = None


class Result(NamedTuple):
    edited: list[Job]
    #: Those that have started or ended, or were never submitted.
    unchanged: list[Job]


def edit(store: Store, choice: Choice, change: Edit) -> Result:
    own_queue = this_queue()
    parse_options(merge_options({}, change.options))
    if "mem" in change.options or not store.exists():
        _check_requests(store, choice, change, own_queue)
    editor = _Editor(change)

    def apply(db: Database) -> Result:
        result = Result([], [])
        for job in choose(db, choice):
            if job.is_editable:
                editor.move(db, job)
                result.edited.append(job)
            else:
                result.unchanged.append(job)
        return result

    result = store.write(apply)
    for queue in editor.queues:
        if queue.allocation == own_queue.allocation:
            ensure_runner(store, queue)  # One of release 46dd17f would leave these jobs alone.
        else:
            queue.wake_runner(store.folder)
    return result


def _check_requests(store: Store, choice: Choice, change: Edit, own_queue: Queue) -> None:
    """Raises if a job could never run after the edit."""

    def read(db: Database) -> list[tuple[Batch, settings.Settings]]:
        ids = {job.batch or 0 for job in choose(db, choice) if job.is_editable}
        return [(one, settings.of_batch(db, one.id)) for one in queues.one_of_each_kind(db, ids)]

    checker = RequestChecker()
    for batch, job_settings in store.read(read):
        if batch.queue == own_queue:  # The GPUs of another Slurm job cannot be seen from here.
            checker.check(merge_options(batch.options, change.options), job_settings)


class _Editor:
    def __init__(self, change: Edit) -> None:
        self._change = change
        #: By the id of a batch, the one to which its edited jobs go, and their options.
        self._moves: dict[int, tuple[int, Mapping[str, Any]]] = {}
        #: Jobs that are put ahead together keep their order, so their batches share this.
        self._precedence = 0
        self.queues: set[Queue] = set()

    def move(self, db: Database, job: Job) -> None:
        assert job.batch is not None
        if job.batch not in self._moves:
            self._moves[job.batch] = self._add_batch(db, queues.batch(db, job.batch))
        transitions.edit(db, job, *self._moves[job.batch])

    def _add_batch(self, db: Database, old: Batch) -> tuple[int, Mapping[str, Any]]:
        change = self._change
        options = merge_options(old.options, change.options)
        new = old._replace(options={**options, TOO_NEW: True})
        if change.held is not None:
            new = new._replace(held=change.held)
        if change.next:
            new = new._replace(next=True, precedence=self._precedence)
        id = queues.add_part(db, new, like=old.id)
        self._precedence = self._precedence or id
        self.queues.add(old.queue)
        return id, options
