"""The history as JSON and CSV. docs/queue.md describes each key."""

import csv
import json
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from ..._core.lifecycle import Kind
from ..._core.text import inert, spreadsheet_cell
from ..._store.folder import StateFolder
from ..._store.jobs import AttemptRow, Job, Times

#: A new key goes at the end, since a script may take CSV's columns by their positions.
_KEYS = (
    *("id", "label", "command", "folder", "state", "exit", "signal", "cause", "gpus", "memory"),
    *("peak", "attempts", "submitted", "started", "ended", "log", "kind", "note", "simulated"),
    *("parks", "error", "waited", "ran", "load"),
    *("arguments", "held", "retry_of", "retried_as", "request", "waits_for"),
)
_TIMES = ("submitted", "started", "ended")


class Entry(NamedTuple):
    job: Job
    attempts: Sequence[AttemptRow]
    times: Times
    #: For a queued job, if that was looked into.
    waits_for: str | None


def print_json(entries: Sequence[Entry], folder: StateFolder) -> None:
    print(json.dumps({"jobs": [_fields(entry, folder) for entry in entries]}))


def print_csv(entries: Sequence[Entry], folder: StateFolder) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_KEYS)
    for entry in entries:
        writer.writerow(_cell(key, value) for key, value in _fields(entry, folder).items())


def log_of(job: Job, folder: StateFolder) -> str | None:
    return folder.log(job.id) if job.kind is Kind.SUBMIT and job.started else None


def request_of(job: Job) -> str | None:
    """Returns what a command has asked for, in a few words such as ``8G low max 2h``."""
    if job.options is None:
        return None
    options = job.options
    words = [str(options.get("mem", "all"))]
    if options.get("count", 1) != 1:
        words.append(f"x{options['count']}")
    words += [f"on {options[name]}" for name in ("devices", "model") if name in options]
    words += [name for name in ("mps", "strict") if options.get(name)]
    if options.get("priority") == "low":
        words.append("low")
    if "max_time" in options:
        words.append(f"max {options['max_time']}")
    return inert(" ".join(words))


def show_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def _fields(entry: Entry, folder: StateFolder) -> dict[str, object]:
    job = entry.job
    fields = job._asdict()
    fields |= {name: round(seconds, 3) for name, seconds in entry.times._asdict().items()}
    fields |= {"log": log_of(job, folder), "gpus": job.gpus or []}
    fields |= {"request": request_of(job), "waits_for": entry.waits_for}
    return {key: fields[key] for key in _KEYS}


def _cell(key: str, value: object) -> object:
    if key in _TIMES and isinstance(value, float):
        return show_time(value)
    if isinstance(value, list):
        return " ".join(map(str, value))
    if not isinstance(value, str):
        return value
    return spreadsheet_cell(value)
