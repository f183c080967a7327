"""``gpusession submit``: checking a batch of jobs, and putting it into the store."""

import json
import os
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._caps import console
from .._claim.pin import unpinned
from .._core.lifecycle import ENDED, Kind, State
from .._core.text import LONGEST_LABEL
from .._gpu.simulation import SIMULATE_VARIABLE
from .._launch import naming
from .._launch.spec import TOO_NEW, check_program, parse_spec
from .._os import logind
from .._os.files import current_folder
from .._session import check_possible
from .._store import jobs, queues, transitions
from .._store.database import Database, Store
from .._store.pruning import prune
from .._store.queues import Batch
from .._store.transitions import NewJob
from ..errors import InvalidRequestError
from .control import this_queue
from .runner_lock import ensure_runner


class Command(NamedTuple):
    #: As its owner wrote it, and as it is run.
    text: str
    argv: list[str]
    label: str

    @staticmethod
    def of_arguments(argv: list[str]) -> "Command":
        return Command(shlex.join(argv), argv, naming.label(argv))

    @staticmethod
    def of_line(line: str, shell: str) -> "Command":
        as_saved = os.fsdecode(line.encode())  # The shell gets the file's bytes in any locale.
        label = naming.label(naming.main_command(line))
        return Command(line, [shell, "-c", as_saved], label)


class Scheduling(NamedTuple):
    """Where a batch stands among the user's other jobs."""

    after: Sequence[int] = ()
    next: bool = False
    max_running: int | None = None


def submit(
    store: Store, commands: Sequence[Command], options: Mapping[str, Any], scheduling: Scheduling
) -> list[int]:
    """Queues them all, or none, and returns their ids.

    They get this process's folder and environment.
    """
    if sys.platform == "linux":
        from .._os.posix.foreground import undo_locale_coercion

        undo_locale_coercion()
    environment = unpinned(os.environ)
    os.environ.clear()
    os.environ.update(environment)
    folder = current_folder()
    spec = parse_spec(commands[0].argv, options, folder, commands[0].label)
    if not scheduling.after:  # Otherwise the earlier job may be the one that builds it.
        check_program(spec.argv[0])
    check_possible(spec.request)
    if folder is None:
        raise InvalidRequestError("The current folder has been deleted.", fix="Go to another.")
    queue, now, timeout = this_queue(), time.time(), spec.request.timeout
    os.umask(umask := os.umask(0o077))
    request = spec.request
    place = request.count, request.devices, request.models, os.getenv("CUDA_VISIBLE_DEVICES")
    deadline = None if timeout is None else now + timeout
    after, is_next, max_running = scheduling
    stored = {**options, TOO_NEW: True} if request.floor else options
    batch = Batch(0, *queue, stored, after, is_next, max_running, deadline, json.dumps(place))
    is_simulated = bool(os.getenv(SIMULATE_VARIABLE))

    def add(db: Database) -> list[int]:
        prune(db, store.folder)
        jobs.by_ids(db, scheduling.after)
        batch_id = queues.add_batch(db, batch, environment, umask)
        ids = []
        for text, argv, own_label in commands:
            label = (options.get("label") or own_label)[:LONGEST_LABEL]
            job = NewJob(
                Kind.SUBMIT, now, label, text, folder, argv, options, batch_id, is_simulated
            )
            ids.append(transitions.add(db, job).id)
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


def again(store: Store, id: int, options: Mapping[str, Any], scheduling: Scheduling) -> list[int]:
    """Queues an earlier job anew, in its own folder. Options that are given replace its own."""
    [job] = store.read(lambda db: jobs.by_ids(db, [id]))
    if not job.argv or not job.folder:
        problem = f"Job {id} was a {job.kind} inside a program, so there is no command to repeat."
        raise InvalidRequestError(problem, fix="Submit that program instead.")
    batch = store.read(lambda db: queues.batch(db, job.batch or 0)) if job.batch else None
    if batch and not scheduling.after:
        scheduling = scheduling._replace(after=_still_to_follow(store, batch.after))
    # The environment of another Slurm job would name GPUs that are no longer ours.
    if batch and batch.queue == this_queue():
        environment, umask = store.read(lambda db: queues.environment_and_umask(db, job.batch or 0))
        os.environ.clear()
        os.environ.update(environment)
        os.umask(umask)
    try:
        os.chdir(job.folder)
    except OSError as error:
        raise InvalidRequestError(
            f"The folder of job {id}, {job.folder!r}, cannot be used: {error.strerror}."
        ) from None
    command = Command(job.command or "", job.argv, job.label or "")
    return submit(store, [command], {**(job.options or {}), **options}, scheduling)


def _still_to_follow(store: Store, ids: Sequence[int]) -> list[int]:
    """Returns those of these jobs that have not ended."""
    states = store.read(lambda db: jobs.states_of(db, ids))
    for id, state in states.items():
        if state in ENDED and state is not State.DONE:
            console.say(f"it was to follow job {id}, which did not succeed. It starts anyway.")
    return [id for id, state in states.items() if state not in ENDED]
