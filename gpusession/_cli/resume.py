"""``gpusession resume``."""

import argparse

from .._caps import console
from .._core.lifecycle import State
from .._parking import by_hand
from .._store.database import Store


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", type=int, metavar="ID")


def execute(options: argparse.Namespace) -> int:
    job, is_coming_back = by_hand.resume(Store(), options.id)
    if job.state in (State.RUNNING, State.DONE):
        console.say(f"job {job.id} is {job.state}.")
    elif job.state is State.PARKED and is_coming_back:
        console.say(f"job {job.id} will run as soon as it has room, ahead of all waiters.")
    else:
        console.say(f"job {job.id} could not be resumed, and is {job.state}. {job.note or ''}")
        return 1
    return 0
