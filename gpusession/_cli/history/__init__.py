"""``gpusession history``."""

import argparse
import sys
import time
from contextlib import suppress

from ..._core.choice import Choice
from ..._core.lifecycle import FAILURES
from ..._ledger.ledger import Ledger
from ..._os.files import Location
from ..._queue import outlook
from ..._store import jobs, line_file, queues
from ..._store.database import Database, Store
from ..._store.lost import notice_lost
from ...errors import GpuSessionError
from ..notices import say_notices
from ..options import add_choice, choice_of, since_of
from ..output import replace_unencodable
from . import details, records, table
from .records import Entry


def configure(parser: argparse.ArgumentParser) -> None:
    add_choice(parser, "all your jobs. A single id shows that job in full")
    add = parser.add_argument
    add("--since", metavar="TIME", help="leave out what ended before then, such as 12h or a date")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--failed", action="store_true", help="only jobs that failed, timed out or were lost")
    add("--queued", action="store_true", help="only queued jobs, in the order of their starts")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print JSON, with sizes in bytes")
    add("--csv", action="store_true", help="print CSV, for a spreadsheet")


def execute(options: argparse.Namespace) -> int:
    store, choice = Store(), choice_of(options)
    entries = _entries(store, choice, options)
    replace_unencodable()
    if options.json:
        records.print_json(entries, store.folder)
    elif options.csv:
        records.print_csv(entries, store.folder)
    elif not entries:
        print(_why_empty(store, options))
    elif options.queued:
        print(*table.of_queued(entries), sep="\n")
    elif choice.is_one_id:
        print(*details.lines(entries[0], store.folder), sep="\n")
    else:
        print(*table.of_jobs(entries), sep="\n")
    sys.stdout.flush()
    say_notices(store)
    return 0


def _entries(store: Store, choice: Choice, options: argparse.Namespace) -> list[Entry]:
    since = since_of(options) or 0
    unrecorded = notice_lost(store)
    tells_waits = options.queued or choice.is_one_id
    held_back = _held_back(store) if tells_waits else []

    def read(db: Database) -> list[Entry]:
        prospects = outlook.prospects(db, held_back) if tells_waits else []
        waits_for = {job.id: text for job, text in prospects}
        if options.queued:
            found = [job for job, _ in prospects]
            if choice:
                ids = {job.id for job in jobs.chosen(db, choice)}
                found = [job for job in found if job.id in ids]
        else:
            found = jobs.chosen(db, choice) if choice else jobs.since(db, since)
            found = [job for job in found if not job.ended or job.ended >= since]
            found.sort(key=lambda job: job.submitted)
        found = [unrecorded.get(job.id, job) for job in found]
        if options.failed:
            found = [job for job in found if job.state in FAILURES]
        attempts, now = jobs.attempts_of(db, found), time.time()
        return [
            Entry(
                job,
                attempts[job.id],
                jobs.times_of(job, attempts[job.id], now),
                waits_for.get(job.id),
            )
            for job in found
        ]

    return store.read(read)


def _held_back(store: Store) -> list[int]:
    """Returns the ids of the jobs in line that a house rule or their load keeps waiting."""
    found = []
    for queue in store.read(queues.queued_counts):
        if in_line := line_file.read(store.folder, queue):
            with suppress(GpuSessionError):  # The job's own note tells of a ledger that fails.
                waiters = Ledger(Location(queue.ledger)).read(()).waiters
                pids = {waiter.holder.pid for waiter in waiters if waiter.is_held_back}
                found += [id for pid, id in in_line.items() if pid in pids]
    return found


def _why_empty(store: Store, options: argparse.Namespace) -> str:
    if store.read(jobs.is_empty):
        return "Your history is empty. `gpusession submit` and `gpusession run` add to it."
    which = "of these jobs" if choice_of(options) or options.since else "of your jobs"
    if options.queued:
        return f"None {which} is queued."
    if options.failed:
        return f"None {which} has failed."
    return "No job in your history matches."
