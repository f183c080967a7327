"""``gpusession logs``."""

import argparse
import os
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from .._caps import console
from .._core.choice import Choice
from .._core.lifecycle import Kind, State
from .._queue.control import choose
from .._queue.summary import name, what_happened
from .._store import jobs
from .._store.database import Store
from .._store.jobs import Job
from .._store.lost import notice_lost
from ..errors import InvalidRequestError
from .notices import say_notices
from .options import add_choice, required_choice

_MOST_NAMED = 20


def configure(parser: argparse.ArgumentParser) -> None:
    add_choice(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until they have ended")


def execute(options: argparse.Namespace) -> int:
    store, choice = Store(), required_choice(options)
    notice_lost(store)
    # The states first: whatever an ended job has written is then in its log.
    found = _with_logs(store.read(lambda db: choose(db, choice)), choice)
    latest = {job.id: job for job in found}
    printer, has_said_notices = _Printer(store, with_headings=not choice.is_one_id), False
    while True:
        for job in found:
            printer.print_what_is_new(job)
        sys.stdout.flush()
        if not has_said_notices and any(job.state is State.QUEUED for job in found):
            has_said_notices = say_notices(store)
        unfinished = [job.id for job in found if not job.ended]
        if not unfinished or not options.follow:
            break
        time.sleep(0.2)
        notice_lost(store)
        found = store.read(lambda db: jobs.by_ids(db, unfinished))  # noqa: B023 (It runs at once.)
        latest.update((job.id, job) for job in found)
    silent = [job for job in latest.values() if not job.started or job.state is State.LOST]
    for job in silent[:_MOST_NAMED]:
        console.say(f"job {job.id}: {job.state}. {what_happened(job)}".rstrip())
    return 0


def _with_logs(found: Sequence[Job], choice: Choice) -> list[Job]:
    submitted, named = [job for job in found if job.kind is Kind.SUBMIT], set(choice.ids)
    for job in found:
        if job.kind is not Kind.SUBMIT and (job.id in named or not submitted):
            raise InvalidRequestError(
                f"Job {job.id} has no log, since it was not started by `submit`.",
                fix="Its output went where that of its own process did.",
            )
    return submitted


class _Printer:
    """Like `tail`, it puts a heading wherever the output changes to another job's."""

    def __init__(self, store: Store, *, with_headings: bool) -> None:
        self._store, self._with_headings = store, with_headings
        self._positions: dict[int, int] = {}
        self._current: int | None = None

    def print_what_is_new(self, job: Job) -> None:
        position = self._positions.get(job.id, 0)
        with suppress(FileNotFoundError), open(self._store.folder.log(job.id), "rb") as log:
            if os.fstat(log.fileno()).st_size <= position:
                return
            if self._with_headings and self._current != job.id:
                gap = "" if self._current is None else "\n"
                heading = f"{gap}==> job {job.id}: {name(job)} <==\n"
                sys.stdout.buffer.write(heading.encode(sys.stdout.encoding, "replace"))
            self._current = job.id
            log.seek(position)
            shutil.copyfileobj(log, sys.stdout.buffer)
            self._positions[job.id] = log.tell()
