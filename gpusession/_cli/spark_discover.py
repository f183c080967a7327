"""``gpusession spark-discover``: this machine's GPUs, in the form that Spark asks for."""

import argparse
import json
import shlex
import sys

from .._claim.selecting import find_machine


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--script", action="store_true", help="print a discovery script instead")
    parser.add_argument("--json", action="store_true", help="accepted; the output is always JSON")


def execute(options: argparse.Namespace) -> int:
    if options.script:
        print(f"#!/bin/sh\nexec {shlex.quote(sys.executable)} -m gpusession spark-discover")
        return 0
    machine = find_machine()
    assert machine is not None
    readings = filter(None, map(machine.gpus.read, machine.inherited()))
    # UUIDs, since an index can mean another GPU inside a container.
    addresses = [reading.card.uuid for reading in readings if reading.mode != "prohibited"]
    print(json.dumps({"name": "gpu", "addresses": addresses}))
    return 0
