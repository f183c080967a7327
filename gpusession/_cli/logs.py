"""``gpusession logs``."""

import argparse
import shutil
import sys
import time
from contextlib import suppress

from .._caps import console
from .._core.lifecycle import Kind, State
from .._store import jobs
from .._store.database import Store
from .._store.lost import notice_lost
from ..errors import InvalidRequestError
from .history import say_notices, what_happened


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", type=int, metavar="ID")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job has ended")


def execute(options: argparse.Namespace) -> int:
    store, position, has_said_notices = Store(), 0, False
    while True:
        notice_lost(store)
        # The state first: whatever an ended job has written is then in the log.
        [job] = store.read(lambda db: jobs.by_ids(db, [options.id]))
        if job.kind is not Kind.SUBMIT:
            raise InvalidRequestError(
                f"Job {job.id} has no log, since it was not started by `submit`.",
                fix="Its output went where that of its own process did.",
            )
        with suppress(FileNotFoundError), open(store.folder.log(job.id), "rb") as log:
            log.seek(position)
            shutil.copyfileobj(log, sys.stdout.buffer)
            position = log.tell()
        sys.stdout.flush()
        has_said_notices = has_said_notices or (job.state is State.QUEUED and say_notices(store))
        if job.ended or not options.follow:
            break
        time.sleep(0.2)
    if not job.started or job.state is State.LOST:
        console.say(f"job {job.id}: {job.state}. {what_happened(job)}".rstrip())
    return 0
