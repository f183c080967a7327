"""``gpusession wait``."""

import argparse

from .._caps import console
from .._core.lifecycle import State
from .._queue import control
from .._store.database import Store
from .history import what_happened

_MOST_NAMED = 20


def configure(parser: argparse.ArgumentParser) -> None:
    help = "default: every job that you have submitted and not yet waited for"
    parser.add_argument("ids", type=int, nargs="*", metavar="ID", help=help)


def execute(options: argparse.Namespace) -> int:
    unsuccessful = [
        job for job in control.wait(Store(), options.ids) if job.state is not State.DONE
    ]
    for job in unsuccessful[:_MOST_NAMED]:
        console.say(f"job {job.id}: {job.state}. {what_happened(job)}".rstrip())
    if len(unsuccessful) > _MOST_NAMED:
        more = len(unsuccessful) - _MOST_NAMED
        console.say(f"{more} more did not succeed. See `gpusession history --failed`.")
    return 1 if unsuccessful else 0
