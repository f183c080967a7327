"""``gpusession usage``."""

from __future__ import annotations

import argparse
import csv
import json
import sys
import time
from typing import TYPE_CHECKING

from .._core.moments import parse_moment
from .._core.text import spreadsheet_cell
from .._status import Status
from .._status.reading import open_machine, shared_status
from .._usage import extra, output_file, timeline
from .._usage.file import UsageFile
from .._usage.report import Report, UserUsage, report_of, show_time
from .._usage.totals import Totals, first_time, totals_between
from ..errors import GpuSessionError, InvalidRequestError

if TYPE_CHECKING:
    from sqlite3 import Connection

_DEFAULT_LENGTH = 30 * 86400


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--since", metavar="TIME", help="a date, or how long ago, such as 7d; default: 30 days")
    add("--until", metavar="TIME", help="the same, and a date includes its day; default: now")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--csv", action="store_true", help="print the users, for a spreadsheet")
    add("--html", metavar="FILE", help="write a page with a timeline of each GPU")


def execute(options: argparse.Namespace) -> int:
    since, until = _limits(options)
    wants_page = options.html is not None
    if wants_page:
        output_file.check_folder(options.html)
        extra.require("matplotlib", "--html")

    def read(db: Connection) -> tuple[Totals, list[Totals]]:
        start = _default_since(until, first_time(db)) if since is None else since
        columns = timeline.read_columns(db, start, until) if wants_page else []
        return totals_between(db, start, until), columns

    totals, columns = UsageFile().read(read)
    report = report_of(totals)
    if wants_page:
        from .._usage.page import page_of

        output_file.replace_file(options.html, page_of(report, columns, _present()).encode())
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    if options.json:
        print(json.dumps(report.to_dict()))
    elif options.csv:
        _print_csv(report)
    elif not wants_page:
        print("\n\n".join([report.summary(), *(table.text() for table in report.tables())]))
    return 0


def _limits(options: argparse.Namespace) -> tuple[float | None, float]:
    """What has yet to come is no part of a report, not even as unknown time."""
    now = until = time.time()
    if options.until is not None:
        until = min(now, parse_moment("--until", options.until, now, end_of_day=True))
    if until <= 0:
        raise InvalidRequestError(f"--until={options.until!r} is before any sample can be.")
    if options.since is None:
        return None, until
    since = max(0, parse_moment("--since", options.since, now))
    if since >= until:
        raise InvalidRequestError(
            f"--since={options.since!r} is not before the report's end, {show_time(until)}.",
            fix="A length of time counts back from now, as in `--since 14d --until 7d`.",
        )
    return since, until


def _default_since(until: float, first: float | None) -> float:
    """Go back 30 days, but not past the first sample."""
    since = max(0, until - _DEFAULT_LENGTH)
    return first if first is not None and since < first < until else since


def _present() -> Status | str:
    """A broken driver is no reason to withhold the past."""
    try:
        return shared_status(open_machine())
    except GpuSessionError as error:
        return error.problem


def _print_csv(report: Report) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(UserUsage._fields)
    for user, *figures in report.users:
        cells = ("" if figure is None else f"{figure:.6f}" for figure in figures)
        writer.writerow([spreadsheet_cell(str(user)), *cells])
