"""``gpusession doctor``."""

import argparse
import json
import math
import signal
import sys
import warnings
from dataclasses import asdict

from .._core.durations import parse_duration
from .._doctor import examine
from ..errors import GpuSessionWarning, InvalidRequestError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--python", default=sys.executable, metavar="PATH", help="the environment to examine")
    add("--timeout", default="2m", metavar="TIME", help="for each framework, such as 90s or 5m")
    add("--json", action="store_true", help="print JSON")


def execute(options: argparse.Namespace) -> int:
    timeout = parse_duration("--timeout", options.timeout)
    if not 0 < timeout < math.inf:
        raise InvalidRequestError(
            f"--timeout {timeout:g} is not valid.", fix="Give a time such as 2m."
        )
    # What a claim would say on the way is in the report.
    warnings.simplefilter("ignore", GpuSessionWarning)
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        signal.signal(number, lambda n, _: sys.exit(128 + n))  # So that a trial is ended too.
    report = examine(options.python, timeout)
    if options.json:
        print(json.dumps(asdict(report)))
    else:
        lines = [*report.facts, ""]
        for finding in sorted(report.findings, key=lambda finding: finding.severity):
            lines += [
                f"{finding.severity}: {finding.cause}",
                f"  {finding.evidence}",
                f"  Fix: {finding.fix}",
            ]
        text = "\n".join(lines if report.findings else [*lines, "No problem was found."])
        print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
    return int(any(finding.severity == "error" for finding in report.findings))
