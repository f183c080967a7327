"""``gpusession park``."""

import argparse

from .._caps import console
from .._parking import by_hand
from .._store.database import Store


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", type=int, metavar="ID")


def execute(options: argparse.Namespace) -> int:
    if why := by_hand.park(Store(), options.id):
        console.say(f"job {options.id} is not parked. {why}")
        return 1
    console.say(f"job {options.id} is parked until `gpusession resume {options.id}`.")
    return 0
