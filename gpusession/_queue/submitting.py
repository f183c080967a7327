"""Checking the jobs of a `submit` or a `retry`, and putting them into the store."""

import json
import os
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._caps import console
from .._core.lifecycle import Kind
from .._core.request import Request
from .._core.text import LONGEST_LABEL
from .._launch import naming
from .._launch.spec import TOO_NEW, check_program
from .._os import logind
from .._os.files import current_folder
from .._store import jobs, notifications, queues, transitions
from .._store.database import Database, Store
from .._store.pruning import prune
from .._store.queues import Batch, Queue
from .._store.transitions import NewJob
from ..errors import InvalidRequestError
from . import settings
from .control import this_queue
from .runner_lock import ensure_runner
from .settings import RequestChecker, Settings, merge_options, parse_options


class Command(NamedTuple):
    #: As its owner wrote it, and as it is run.
    text: str
    argv: list[str]
    label: str

    @staticmethod
    def of_arguments(argv: list[str], label: str | None) -> "Command":
        return Command(shlex.join(argv), argv, label or naming.label(argv))

    @staticmethod
    def of_line(line: str, shell: str, label: str | None) -> "Command":
        as_saved = os.fsdecode(line.encode())  # The shell gets the file's bytes in any locale.
        label = label or naming.label(naming.main_command(line))
        return Command(line, [shell, "-c", as_saved], label)


@dataclass(frozen=True, eq=False)
class Terms:
    """What several jobs ask for alike. Jobs with one `Terms` object share a batch in the store."""

    options: Mapping[str, Any]
    settings: Settings
    #: A job that is repeated along with these stands for its new job.
    after: Sequence[int] = ()


class Draft(NamedTuple):
    """A job that is about to be queued."""

    command: Command
    folder: str
    terms: Terms
    #: The id of the ended job that it repeats.
    retry_of: int | None = None


class Scheduling(NamedTuple):
    """What holds for a `submit` or a `retry` as a whole."""

    next: bool = False
    max_running: int | None = None
    notify: str | None = None


def drafts_of(
    commands: Sequence[Command], options: Mapping[str, Any], after: Sequence[int]
) -> list[Draft]:
    """The jobs get this process's folder and environment."""
    terms = Terms(merge_options({}, options), settings.own(), after)
    folder = current_folder()
    if folder is None:
        raise InvalidRequestError("The current folder has been deleted.", fix="Go to another.")
    return [Draft(command, folder, terms) for command in commands]


def check(drafts: Sequence[Draft]) -> dict[Terms, Request]:
    """Raises if any job could never run. Returns the request that each of the terms make."""
    checker, requests = RequestChecker(), {}
    programs: set[tuple[str, str, str | None]] = set()
    search_paths: dict[Terms, str | None] = {}
    for command, folder, terms, _ in drafts:
        is_new = terms not in requests
        if is_new:
            search_paths[terms] = terms.settings.environment.get("PATH")
        program = command.argv[0], folder, search_paths[terms]
        # A job that it is to follow may be the one that builds the program.
        if program not in programs and not terms.after:
            programs.add(program)
            parse_options(terms.options)  # A mistyped option is the likelier fault.
            _check_program(command.argv[0], folder, terms.settings)
        if is_new:
            requests[terms] = checker.check(terms.options, terms.settings)
    return requests


def _check_program(program: str, folder: str, job_settings: Settings) -> None:
    if folder != current_folder():
        os.chdir(folder)
    with settings.applied(job_settings):
        check_program(program)


def submit(
    store: Store, drafts: Sequence[Draft], scheduling: Scheduling, *, only_once: bool = False
) -> list[int]:
    """Queues them all, or none, and returns their ids.

    With *only_once*, it raises if another process has meanwhile retried one of the same jobs.
    """
    queue = this_queue()
    requests = check(drafts)

    def add(db: Database) -> list[int]:
        prune(db, store.folder)
        if only_once:
            _check_not_retried(db, drafts)
        writer = _Writer(db, queue, scheduling)
        ids = [writer.add(draft, requests[draft.terms]) for draft in drafts]
        if scheduling.notify:
            notifications.add(db, writer.origin, scheduling.notify)
        return ids

    ids = store.write(add)
    ensure_runner(store, queue)
    if queue.allocation:
        console.say(
            f"these jobs end with {queue.allocation}, so keep it alive with `gpusession wait`."
        )
    elif logind.ends_us_at_logout():
        console.say(
            "systemd is set to end your processes when you log out, and these jobs with them. See "
            '"Logging out" in docs/queue.md.'
        )
    return ids


def _check_not_retried(db: Database, drafts: Sequence[Draft]) -> None:
    for job in jobs.by_ids(db, [draft.retry_of for draft in drafts if draft.retry_of]):
        if job.retried_as:
            raise InvalidRequestError(
                f"Job {job.id} has just been retried as job {job.retried_as}.",
                fix="Nothing more was queued.",
            )


class _Writer:
    """Adds the jobs of one origin, and a batch whenever a job has other terms than those before."""

    def __init__(self, db: Database, queue: Queue, scheduling: Scheduling) -> None:
        self._db, self._queue, self._scheduling = db, queue, scheduling
        self._now = time.time()
        self.origin = 0
        #: The id of the batch on these terms, and whether its GPUs are simulated.
        self._batches: dict[Terms, tuple[int, bool]] = {}
        self._new_id_of: dict[int, int] = {}

    def add(self, draft: Draft, request: Request) -> int:
        (text, argv, label), folder, terms, retry_of = draft
        if terms not in self._batches:
            batch = self._add_batch(terms, request, label)
            self._batches[terms] = batch, terms.settings.is_simulated
        batch, is_simulated = self._batches[terms]
        label, options = label[:LONGEST_LABEL], terms.options
        job = NewJob(
            Kind.SUBMIT, self._now, label, text, folder, argv, options, batch, is_simulated
        )
        if retry_of is None:
            return transitions.add(self._db, job).id
        self._new_id_of[retry_of] = transitions.add_retry(self._db, job, retry_of).id
        return self._new_id_of[retry_of]

    def _add_batch(self, terms: Terms, request: Request, label: str) -> int:
        after = [self._new_id_of.get(id, id) for id in terms.after]
        jobs.by_ids(self._db, [id for id in terms.after if id not in self._new_id_of])
        environment, options = terms.settings.environment, terms.options
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        # Release 46dd17f would show every job of a grid with the label as it was typed.
        is_template = "{" in options.get("label", "") and options["label"] != label
        if request.floor or self.origin or is_template:
            options = {**options, TOO_NEW: True}
        batch = Batch(
            0,
            *self._queue,
            options=options,
            after=after,
            next=self._scheduling.next,
            max_running=self._scheduling.max_running,
            deadline=None if request.timeout is None else self._now + request.timeout,
            place=json.dumps([request.count, request.devices, request.models, visible]),
            origin=self.origin,
            precedence=self.origin,
        )
        batch_id = queues.add_batch(self._db, batch, environment, terms.settings.umask)
        self.origin = self.origin or batch_id
        return batch_id
