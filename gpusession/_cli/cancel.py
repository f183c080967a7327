"""``gpusession cancel``."""

import argparse

from .._caps import console
from .._history.store import Store
from .._jobs import control
from ..errors import InvalidRequestError
from .history import say_if_stalled


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", type=int, nargs="*", metavar="ID")
    parser.add_argument("--all", action="store_true", help="every job that you have submitted")


def execute(options: argparse.Namespace) -> int:
    if bool(options.ids) == options.all:
        raise InvalidRequestError("Give either the ids of jobs, or --all.")
    store = Store()
    for job in control.cancel(store, options.ids or None):
        console.say(f"job {job.id} had already ended ({job.state}).")
    say_if_stalled(store)
    return 0
