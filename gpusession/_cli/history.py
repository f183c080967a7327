"""``gpusession history``."""

import argparse
import csv
import json
import re
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import _attention
from .._caps import console
from .._core.durations import parse_duration, show_duration
from .._core.lifecycle import FAILURES, Kind, State, describe_code
from .._core.text import inert
from .._store import jobs
from .._store.database import Database, Store
from .._store.jobs import Job, Times
from .._store.lost import notice_lost

_KEYS = (
    *("id", "label", "command", "folder", "state", "exit", "signal", "cause", "gpus", "memory"),
    *("peak", "attempts", "submitted", "started", "ended", "log", "kind", "note", "simulated"),
    *("parks", "error", "waited", "ran"),
)
_TIMES = ("submitted", "started", "ended")


class _Entry(NamedTuple):
    job: Job
    times: Times


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--since", metavar="TIME", help="leave out what ended longer ago than this, such as 12h")
    add("--failed", action="store_true", help="only jobs that failed, timed out or were lost")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    form.add_argument("--csv", action="store_true", help="print CSV, for a spreadsheet")


def execute(options: argparse.Namespace) -> int:
    store = Store()
    since = 0 if options.since is None else time.time() - parse_duration("--since", options.since)
    unrecorded = notice_lost(store)

    def read(db: Database) -> list[_Entry]:
        found = [unrecorded.get(job.id, job) for job in jobs.since(db, since)]
        if options.failed:
            found = [job for job in found if job.state in FAILURES]
        attempts, now = jobs.attempts_of(db, found), time.time()
        return [_Entry(job, jobs.times_of(job, attempts[job.id], now)) for job in found]

    entries = sorted(store.read(read), key=lambda entry: entry.job.submitted)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    if options.json:
        print(json.dumps({"jobs": [_fields(entry, store) for entry in entries]}))
    elif options.csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(_KEYS)
        for entry in entries:
            writer.writerow(_cell(key, value) for key, value in _fields(entry, store).items())
    else:
        print("\n".join(_table(entries)) or "There is no such job in your history.")
    sys.stdout.flush()
    say_notices(store)
    return 0


def say_notices(store: Store) -> bool:
    """Says what needs a person, and returns whether anything does."""
    notices = _attention.notices(store)
    for notice in notices:
        console.say(notice)
    return bool(notices)


def what_happened(job: Job) -> str:
    """Returns a few sentences on a job that has not simply finished."""
    parts = [" ".join(job.note.split())] if job.note else []
    if job.state is State.LOST and not parts:
        parts = ["Its end was not seen: it or its supervisor was killed, or the machine went down."]
    code = -job.signal if job.signal else job.exit
    if job.state is State.FAILED and code and not parts:
        parts = [f"It {describe_code(code)}."]
    if job.parks and job.state is not State.PARKED:
        parts.append(f"It was parked {'once' if job.parks == 1 else f'{job.parks} times'}.")
    if job.cause:
        parts.append(f"Likely cause: {job.cause}.")
    if job.error and job.error not in (job.note, *parts):
        parts.append(f"Its error: {job.error}")
    return inert(" ".join(parts), None)


def _fields(entry: _Entry, store: Store) -> dict[str, object]:
    job = entry.job
    log = store.folder.log(job.id) if job.kind is Kind.SUBMIT and job.started else None
    times = {name: round(seconds, 3) for name, seconds in entry.times._asdict().items()}
    fields = job._asdict() | times | {"log": log, "gpus": job.gpus or []}
    return {key: fields[key] for key in _KEYS}


def _cell(key: str, value: object) -> object:
    if key in _TIMES and isinstance(value, float):
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(value))
    if isinstance(value, list):
        return " ".join(map(str, value))
    if not isinstance(value, str):
        return value
    # A spreadsheet runs a cell that starts like a formula. Some also split cells at a semicolon.
    return re.sub(r"(^|;)(?=[\s\"]*[-=+@])", r"\1'", inert(value, None))


def _table(entries: Sequence[_Entry]) -> Iterator[str]:
    if not entries:
        return
    rows = [("id", "state", "started", "waited", "ran", "GPU", "peak/budget"), *map(_row, entries)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading, *lines = ("  ".join(map(str.ljust, row, widths)) for row in rows)
    yield f"{heading}  command"
    for entry, line in zip(entries, lines, strict=True):
        yield f"{line}  {_name(entry.job)}"
        if text := what_happened(entry.job):
            yield f"{'':{widths[0] + 2}}{text}"


def _row(entry: _Entry) -> tuple[str, ...]:
    job, times = entry
    peak = "?" if job.peak is None else f"{job.peak / 2**30:.1f}"
    return (
        str(job.id),
        str(job.state),
        time.strftime("%m-%d %H:%M", time.localtime(job.started)) if job.started else "",
        show_duration(times.waited),
        show_duration(times.ran) if job.started else "",
        ",".join(map(str, job.gpus or ())),
        f"{peak}/{job.memory / 2**30:.1f}G" if job.memory else "",
    )


def _name(job: Job) -> str:
    """Leaves out a label that gpusession has made up, since that adds nothing to the command."""
    is_chosen = (job.options or {}).get("label") or (job.argv is None and job.label != job.command)
    name = inert(f"{job.label}: {job.command}" if is_chosen else job.command or "", None)
    return f"{name} (simulated)" if job.simulated else name
