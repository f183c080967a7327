"""``gpusession cancel``."""

import argparse

from .._caps import console
from .._queue import control
from .._store.database import Store
from ..errors import InvalidRequestError
from .history import say_notices


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", type=int, nargs="*", metavar="ID")
    parser.add_argument("--all", action="store_true", help="every job that you have submitted")


def execute(options: argparse.Namespace) -> int:
    if bool(options.ids) == options.all:
        raise InvalidRequestError("Give either the ids of jobs, or --all.")
    store = Store()
    for job in control.cancel(store, options.ids or None):
        console.say(f"job {job.id} had already ended ({job.state}).")
    say_notices(store)
    return 0
