"""``gpusession resume``."""

import argparse

from .._caps import console
from .._history import orders
from .._history.store import Store
from .._jobs import ordering


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", type=int, metavar="ID")


def execute(options: argparse.Namespace) -> int:
    store = Store()
    job = ordering.resume(store, options.id)
    if job.state in ("running", "done"):
        console.say(f"job {job.id} is {job.state}.")
    elif job.state == "parked" and orders.is_in_hand(store.folder, job.token or ""):
        console.say(f"job {job.id} will run as soon as it has room, ahead of all waiters.")
    else:
        console.say(f"job {job.id} could not be resumed, and is {job.state}. {job.note or ''}")
        return 1
    return 0
