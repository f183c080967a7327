"""``gpusession retry``."""

import argparse

from .._caps import console
from .._queue import retrying, submitting
from .._queue.control import this_queue
from .._queue.retrying import Selection
from .._queue.settings import merge_options, parse_options
from .._queue.submitting import Draft
from .._store.database import Database, Store
from .._store.lost import notice_lost
from .batches import add_scheduling, print_commands, print_ids, scheduling_of
from .options import JOB_OPTIONS, add_changes, add_choice, choice_of, job_options, since_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpusession retry [JOB ...] [--failed] [--since TIME] [options]"
    add_choice(parser, "the failures of your latest batch that has any")
    add = parser.add_argument
    add(
        "--failed",
        action="store_true",
        help="only failures that have not been retried, and the jobs that they have cancelled",
    )
    add("--since", metavar="TIME", help="only jobs that ended since then, such as 12h or a date")
    add_scheduling(parser)
    add_changes(parser, *(name for name in JOB_OPTIONS if name != "label"))


def execute(options: argparse.Namespace) -> int:
    this_queue()
    store, choice, since = Store(), choice_of(options), since_of(options)
    scheduling, changes = scheduling_of(options), job_options(options)
    parse_options(merge_options({}, changes))
    only_failed = options.failed or not choice
    notice_lost(store)

    def read(db: Database) -> tuple[Selection, list[Draft]]:
        selection = retrying.select(db, choice, only_failed=only_failed, since=since)
        return selection, retrying.drafts_of(db, selection.jobs, changes)

    selection, drafts = store.read(read)
    if not drafts:
        console.say("there is nothing to retry.")
        return 0 if only_failed else 1
    if options.dry_run:
        submitting.check(drafts)
        print_commands(drafts)
        return 0
    scheduling = scheduling._replace(max_running=scheduling.max_running or selection.max_running)
    print_ids(submitting.submit(store, drafts, scheduling, only_once=only_failed))
    return 0
