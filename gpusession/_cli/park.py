"""``gpusession park``."""

import argparse

from .._caps import console
from .._history.store import Store
from .._jobs import ordering


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", type=int, metavar="ID")


def execute(options: argparse.Namespace) -> int:
    if why := ordering.park(Store(), options.id):
        console.say(f"job {options.id} is not parked. {why}")
        return 1
    console.say(f"job {options.id} is parked until `gpusession resume {options.id}`.")
    return 0
