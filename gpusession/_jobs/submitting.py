"""``gpusession submit``: checking a batch of jobs, and putting it into the store."""

import configparser
import glob
import json
import os
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .._caps import console
from .._claim.pin import unpinned
from .._core.text import LONGEST_LABEL
from .._gpu.simulation import SIMULATE_VARIABLE
from .._history import jobs, queues
from .._history.folder import JOB_VARIABLE
from .._history.store import Database, Store, insert
from .._os.files import current_folder
from .._session import check_possible
from ..errors import InvalidRequestError
from . import naming
from .control import ensure_runner, this_queue
from .spec import check_program, parse_spec


class Command(NamedTuple):
    #: As its owner wrote it, and as it is run.
    text: str
    words: list[str]
    label: str

    @staticmethod
    def of_words(words: list[str]) -> "Command":
        return Command(shlex.join(words), words, naming.label(words))

    @staticmethod
    def of_line(line: str, shell: str) -> "Command":
        as_saved = os.fsdecode(line.encode())  # The shell gets the file's bytes in any locale.
        label = naming.label(naming.main_command(line))
        return Command(line, [shell, "-c", as_saved], label)


class Order(NamedTuple):
    """Where a batch stands among the user's other jobs."""

    after: Sequence[int] = ()
    next: bool = False
    max_running: int | None = None


def submit(
    store: Store, commands: Sequence[Command], options: Mapping[str, Any], order: Order
) -> list[int]:
    """Queue them all, or none. They get this process's folder and environment."""
    if sys.platform == "linux":
        from .._os.posix.foreground import undo_locale_coercion

        undo_locale_coercion()
    environment = unpinned(os.environ)
    environment.pop(JOB_VARIABLE, None)
    os.environ.clear()
    os.environ.update(environment)
    spec = parse_spec(commands[0].words, options, commands[0].label)
    if not order.after:  # Otherwise the earlier job may be the one that builds it.
        check_program(spec.words[0])
    check_possible(spec.request)
    if (folder := current_folder()) is None:
        raise InvalidRequestError("The current folder has been deleted.", fix="Go to another.")
    queue, now, timeout = this_queue(), time.time(), spec.request.timeout
    os.umask(umask := os.umask(0o077))
    request = spec.request
    place = request.count, request.devices, request.models, os.getenv("CUDA_VISIBLE_DEVICES")

    def add(db: Database) -> list[int]:
        jobs.by_ids(db, order.after)
        shared = {"options": options, "environment": environment, "umask": umask}
        shared |= {
            "deadline": None if timeout is None else now + timeout,
            "place": json.dumps(place),
        }
        batch = insert(db, "batches", {**queue._asdict(), **order._asdict(), **shared})
        fields = {"kind": "submit", "state": "queued", "batch": batch, "submitted": now}
        fields |= {
            "folder": folder,
            "options": options,
            "simulated": bool(os.getenv(SIMULATE_VARIABLE)),
        }
        jobs.prune(db, store.folder)
        return [
            insert(
                db,
                "jobs",
                fields
                | {
                    "command": text,
                    "words": words,
                    "label": (options.get("label") or label)[:LONGEST_LABEL],
                },
            )
            for text, words, label in commands
        ]

    ids = store.write(add)
    ensure_runner(store, queue)
    if queue.allocation:
        console.say(
            f"these jobs end with {queue.allocation}, so keep it alive with `gpusession wait`."
        )
    elif _ends_at_logout():
        console.say(
            "systemd is set to end your processes when you log out, and these jobs with them. See "
            '"Logging out" in docs/queue.md.'
        )
    return ids


def again(store: Store, id: int, options: Mapping[str, Any], order: Order) -> list[int]:
    """Queue an earlier job anew, in its own folder. The options that are given replace its own."""
    [job] = store.read(lambda db: jobs.by_ids(db, [id]))
    if not job.words or not job.folder:
        problem = f"Job {id} was a {job.kind} inside a program, so there is no command to repeat."
        raise InvalidRequestError(problem, fix="Submit that program instead.")
    batch = store.read(lambda db: queues.batch(db, job.batch or 0)) if job.batch else None
    if batch and not order.after:
        order = order._replace(after=_still_to_follow(store, batch.after))
    # The environment of another Slurm job would name GPUs that are no longer ours.
    if batch and batch.queue == this_queue():
        environment, umask = store.read(lambda db: queues.surroundings(db, job.batch or 0))
        os.environ.clear()
        os.environ.update(environment)
        os.umask(umask)
    try:
        os.chdir(job.folder)
    except OSError as error:
        raise InvalidRequestError(
            f"The folder of job {id}, {job.folder!r}, cannot be used: {error.strerror}."
        ) from None
    command = Command(job.command or "", job.words, job.label or "")
    return submit(store, [command], {**(job.options or {}), **options}, order)


def _still_to_follow(store: Store, ids: Sequence[int]) -> list[int]:
    earlier = store.read(lambda db: [job for id in ids for job in jobs.where(db, "id = ?", id)])
    for job in earlier:
        if job.ended and job.state != "done":
            console.say(f"it was to follow job {job.id}, which did not succeed. It starts anyway.")
    return [job.id for job in earlier if not job.ended]


def _ends_at_logout() -> bool:
    if not os.environ.get("XDG_SESSION_ID"):
        return False
    settings = configparser.ConfigParser(strict=False, interpolation=None)
    with suppress(configparser.Error, OSError, ValueError), open("/proc/self/cgroup") as cgroup:
        settings.read(
            ["/etc/systemd/logind.conf", *sorted(glob.glob("/etc/systemd/logind.conf.d/*.conf"))]
        )
        return "/session-" in cgroup.read() and settings.getboolean(
            "Login", "KillUserProcesses", fallback=False
        )
    return False
