"""``gpusession spark-discover``: this machine's GPUs, in the form that Spark asks for."""

import argparse
import json
import shlex
import sys

from .._claim.selecting import find_machine
from ..errors import InvalidRequestError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--script", action="store_true", help="print a discovery script instead")
    parser.add_argument("--indices", action="store_true", help="give indices instead of UUIDs")
    parser.add_argument("--json", action="store_true", help="accepted; the output is always JSON")


def execute(options: argparse.Namespace) -> int:
    if options.script:
        command = f"{shlex.quote(sys.executable)} -m gpusession spark-discover"
        print(f"#!/bin/sh\nexec {command}{' --indices' * options.indices}")
        return 0
    machine = find_machine()
    assert machine is not None
    readings = filter(None, map(machine.gpus.read, machine.inherited()))
    cards = [reading.card for reading in readings if reading.mode != "prohibited"]
    if options.indices and any(card.parent for card in cards):
        raise InvalidRequestError(
            "A MIG slice has no index of its own.", fix="Leave --indices out."
        )
    # UUIDs by default, since an index can mean another GPU inside a container.
    addresses = [str(card.index) if options.indices else card.uuid for card in cards]
    print(json.dumps({"name": "gpu", "addresses": addresses}))
    return 0
