"""``gpusession history``."""

import argparse
import csv
import json
import re
import sys
import time
from collections.abc import Iterator, Sequence

from .._caps import console
from .._core.durations import parse_duration, show_duration
from .._core.text import inert
from .._history import jobs, queues
from .._history.jobs import Job
from .._history.store import Store
from .._jobs.child import ending

_KEYS = (
    *("id", "label", "command", "folder", "state", "exit", "signal", "cause", "gpus", "memory"),
    *("peak", "attempts", "submitted", "started", "ended", "log", "kind", "note", "simulated"),
    "parks",
)
_TIMES = ("submitted", "started", "ended")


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
    lost = jobs.notice_lost(store)
    found = store.read(lambda db: jobs.where(db, "ended IS NULL OR ended >= ?", since))
    found = [job._replace(**lost[job.id]) if job.id in lost else job for job in found]  # type: ignore[arg-type]
    if options.failed:
        found = [job for job in found if job.state in ("failed", "timeout", "lost")]
    found.sort(key=lambda job: job.submitted)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    if options.json:
        print(json.dumps({"jobs": [_fields(job, store) for job in found]}))
    elif options.csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(_KEYS)
        writer.writerows([_cell(*pair) for pair in _fields(job, store).items()] for job in found)
    else:
        print("\n".join(_table(found)) or "There is no such job in your history.")
    sys.stdout.flush()
    say_if_stalled(store)
    return 0


def say_if_stalled(store: Store) -> bool:
    stalled = queues.stalled(store)
    for queue, count in stalled.items():
        console.say(queues.describe_stall(queue, count))
    return bool(stalled)


def what_happened(job: Job) -> str:
    """For a job that has not simply finished."""
    parts = [" ".join(job.note.split())] if job.note else []
    if job.state == "lost" and not parts:
        parts = ["Its end was not seen: it or its supervisor was killed, or the machine went down."]
    if job.state == "failed" and not parts and (code := -(job.signal or 0) or job.exit):
        parts = [f"It {ending(code)}."]
    if job.parks and job.state != "parked":
        parts.append(f"It was parked {'once' if job.parks == 1 else f'{job.parks} times'}.")
    if job.cause:
        parts.append(f"Likely cause: {job.cause}.")
    return inert(" ".join(parts), None)


def _fields(job: Job, store: Store) -> dict[str, object]:
    log = store.folder.log(job.id) if job.kind == "submit" and job.started else None
    fields = job._asdict() | {"log": log, "gpus": job.gpus or [], "simulated": bool(job.simulated)}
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


def _table(found: Sequence[Job]) -> Iterator[str]:
    rows = [("id", "state", "started", "waited", "ran", "GPU", "peak/budget"), *map(_row, found)]
    if not found:
        return
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for job, row in zip([None, *found], rows, strict=True):
        cells = "  ".join(map(str.ljust, row, widths))
        yield f"{cells}  {_name(job) if job else 'command'}"
        if job and (text := what_happened(job)):
            yield f"{'':{widths[0] + 2}}{text}"


def _row(job: Job) -> tuple[str, ...]:
    end = job.ended or time.time()
    peak = "?" if job.peak is None else f"{job.peak / 2**30:.1f}"
    return (
        str(job.id),
        inert(job.state),
        time.strftime("%m-%d %H:%M", time.localtime(job.started)) if job.started else "",
        show_duration(max(0, (job.started or end) - job.submitted)),
        show_duration(max(0, end - job.started)) if job.started else "",
        ",".join(map(str, job.gpus or ())),
        f"{peak}/{job.memory / 2**30:.1f}G" if job.memory else "",
    )


def _name(job: Job) -> str:
    """A label that gpusession has made up adds nothing to the command."""
    chosen = (job.options or {}).get("label") or (job.words is None and job.label != job.command)
    name = f"{job.label}: {job.command}" if chosen else job.command or ""
    return inert(name, None) + " (simulated)" * bool(job.simulated)
