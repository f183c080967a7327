"""``gpusession cancel``."""

import argparse

from .._caps import console
from .._core.choice import name_jobs
from .._queue import control
from .._store.database import Store
from ..errors import InvalidRequestError
from .notices import say_notices
from .options import add_choice, choice_of

_MOST_NAMED = 3


def configure(parser: argparse.ArgumentParser) -> None:
    add_choice(parser)
    parser.add_argument("--all", action="store_true", help="every job that you have submitted")


def execute(options: argparse.Namespace) -> int:
    choice = choice_of(options)
    if bool(choice) == options.all:
        raise InvalidRequestError(
            "Give either the ids of jobs, or --all.",
            fix="A range such as 3-7, --label L and --batch ID also choose jobs.",
        )
    store = Store()
    ended = control.cancel(store, choice or None)
    if len(ended) > _MOST_NAMED:
        console.say(f"{name_jobs([job.id for job in ended])} had already ended.")
    else:
        for job in ended:
            console.say(f"job {job.id} had already ended ({job.state}).")
    say_notices(store)
    return 0
