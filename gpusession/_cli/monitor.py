"""``gpusession monitor``."""

import argparse
import signal
from contextlib import suppress

from .._core.durations import parse_duration
from .._usage.monitor import Monitor
from ..errors import InvalidRequestError

_SHORTEST, _LONGEST = 0.01, 31 * 86400


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--every", default="1m", metavar="TIME", help="the time between samples; default: 1m")
    add("--once", action="store_true", help="add one sample that stands for --every, as from cron")
    add("--prometheus", metavar="FILE", help="keep metrics in this file, for node-exporter")


def execute(options: argparse.Namespace) -> int:
    every = parse_duration("--every", options.every)
    if not _SHORTEST <= every <= _LONGEST:
        raise InvalidRequestError(
            f"--every={options.every!r} is not between 0.01s and 31d.",
            fix="A minute suits most machines.",
        )
    monitor = Monitor(every, options.prometheus)
    if options.once:
        return 0 if monitor.sample() else 2
    # When systemd stops it, it is to leave no draft and no journal behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        monitor.run()
    return 0
