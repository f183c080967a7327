"""``gpusession retry`` and ``submit --again``: which jobs are repeated, and on what terms."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._caps import console
from .._core.choice import Choice, name_jobs
from .._core.lifecycle import ENDED, FAILURES, State
from .._store import jobs, queues
from .._store.database import Database
from .._store.jobs import Job
from .._store.queues import Batch
from ..errors import InvalidRequestError
from . import settings
from .control import choose, this_queue
from .settings import Settings, merge_options
from .submitting import Command, Draft, Terms


class Selection(NamedTuple):
    jobs: list[Job]
    #: The lowest `--max-running` that any of them had.
    max_running: int | None


def select(db: Database, choice: Choice, *, only_failed: bool, since: float | None) -> Selection:
    """Returns the ended jobs that `retry` repeats, and says which of the chosen it leaves out."""
    found = with_commands(choose(db, choice), choice) if choice else jobs.unretried_failures(db)
    if since is not None:
        found = [job for job in found if not job.ended or job.ended >= since]
    elif found and not choice:
        latest = max(job.origin or 0 for job in found)
        found = [job for job in found if job.origin == latest]

    if only_failed:
        found = [job for job in found if job.state in FAILURES and not job.retried_as]
        found = _with_dependants(db, found)
    elif unfinished := [job.id for job in found if not job.ended]:
        console.say(f"not ended yet, and so left out: {name_jobs(unfinished)}.")
        found = [job for job in found if job.ended]
    return Selection(found, queues.lowest_max_running(db, {job.batch for job in found}))


def with_commands(found: Sequence[Job], choice: Choice) -> list[Job]:
    """Leaves out tasks and sessions. It raises if one was named, or if nothing else is left."""
    commands = [job for job in found if job.argv and job.folder]
    named = set(choice.ids)
    for job in found:
        if not (job.argv and job.folder) and (job.id in named or not commands):
            raise InvalidRequestError(
                f"Job {job.id} was a {job.kind} inside a program, so there is no command to "
                "repeat.",
                fix="Submit that program instead.",
            )
    return commands


def _with_dependants(db: Database, failed: Sequence[Job]) -> list[Job]:
    """Adds the jobs that these failures have cancelled, each after those that it was to follow."""
    found = {job.id: job for job in failed}
    waiting = jobs.unretried_dependants(db) if failed else []
    awaited = {
        batch: [jobs.latest_retry(db, id) for id in queues.batch(db, batch or 0).after]
        for batch in {job.batch for job in waiting}
    }
    states = jobs.states_of(db, {id for ids in awaited.values() for id in ids})
    unsuccessful = {id for id, state in states.items() if _is_unsuccessful(state)}
    while True:  # A second pass finds more only where a retry has a higher id than its dependant.
        count = len(found)
        for job in waiting:
            obstacles = unsuccessful.intersection(awaited[job.batch])
            if obstacles and obstacles <= found.keys():
                found[job.id] = job
        waiting = [job for job in waiting if job.id not in found]
        if len(found) == count:
            break
    if left_out := [job.id for job in waiting if any(id in found for id in awaited[job.batch])]:
        console.say(f"left out: {name_jobs(left_out)}, which must also follow another failed job.")
    return list(found.values())


def _is_unsuccessful(state: State) -> bool:
    return state in ENDED and state is not State.DONE


def drafts_of(
    db: Database, originals: Sequence[Job], options: Mapping[str, Any], after: Sequence[int] = ()
) -> list[Draft]:
    """Each job keeps its folder and its options, but for those that are given."""
    repeater = _Repeater(db, options, after)
    return [repeater.draft(job) for job in originals]


class _Repeater:
    def __init__(self, db: Database, options: Mapping[str, Any], after: Sequence[int]) -> None:
        self._db, self._options, self._after = db, options, after
        self._queue, self._own_settings = this_queue(), settings.own()
        self._repeated: set[int] = set()
        self._folders: set[str] = set()
        #: Jobs on equal terms get the same object, and so share a batch.
        self._terms_of_batch: dict[int, Terms] = {}
        self._terms: dict[tuple[str, Settings], Terms] = {}

    def draft(self, job: Job) -> Draft:
        assert job.argv is not None
        assert job.folder is not None
        self._check_folder(job, job.folder)
        label = self._options.get("label") or job.label or ""
        terms = self._terms_of_batch.get(job.batch or 0) or self._terms_of(job)
        if job.ended:
            self._repeated.add(job.id)
        command = Command(job.command or "", job.argv, label)
        return Draft(command, job.folder, terms, job.id if job.ended else None)

    def _check_folder(self, job: Job, folder: str) -> None:
        if folder in self._folders:
            return
        try:
            os.chdir(folder)
        except OSError as error:
            raise InvalidRequestError(
                f"The folder of job {job.id}, {folder!r}, cannot be used: {error.strerror}."
            ) from None
        self._folders.add(folder)

    def _terms_of(self, job: Job) -> Terms:
        job_settings, after = self._own_settings, self._after
        if job.batch:
            batch = queues.batch(self._db, job.batch)
            after = after or self._still_to_follow(job, batch)
            # The environment of another Slurm job would name GPUs that are no longer ours.
            if batch.queue == self._queue:
                job_settings = settings.of_batch(self._db, job.batch)
        options = merge_options(job.options, self._options)
        key = json.dumps([options, after]), job_settings
        terms = self._terms.setdefault(key, Terms(options, job_settings, after))
        if job.batch:
            self._terms_of_batch[job.batch] = terms
        return terms

    def _still_to_follow(self, job: Job, batch: Batch) -> list[int]:
        """Returns the jobs that it was to follow, or their retries, which have yet to run."""
        ids = [
            id if id in self._repeated else jobs.latest_retry(self._db, id) for id in batch.after
        ]
        awaited = []
        for id, state in jobs.states_of(self._db, ids).items():
            if id in self._repeated or state not in ENDED:
                awaited.append(id)
            elif state is not State.DONE:
                console.say(
                    f"job {job.id} was to follow job {id}, which did not succeed. It starts anyway."
                )
        return awaited
