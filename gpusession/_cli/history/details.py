"""``gpusession history ID``: one job in full."""

import os
import re
import shutil
import textwrap
from collections.abc import Iterator

from ..._core.durations import show_duration
from ..._core.lifecycle import FAILURES, State, describe_code
from ..._core.sizes import show
from ..._core.text import inert
from ..._launch.advice import with_flags
from ..._queue.summary import what_happened
from ..._store.folder import StateFolder
from ..._store.jobs import AttemptRow, Job
from .records import Entry, log_of, request_of, show_time

_TITLE_WIDTH = 11
_LAST_LINES, _LONGEST_LINE = 10, 300
#: The bytes at the end of a log that are read.
_TAIL = 2**19
_COLOUR = r"\x1b\[[0-9;?]*[A-Za-z]"


def lines(entry: Entry, folder: StateFolder) -> Iterator[str]:
    job, log = entry.job, log_of(entry.job, folder)
    state = f"{job.state}, held" if job.held else job.state
    yield f"Job {job.id}: {state}" + (" (simulated)" if job.simulated else "")
    for title, text in _facts(entry):
        if text:
            yield _paragraph(title, text)
    tail = _read_tail(log) if log else ""
    if log:
        yield _paragraph("Log", log)
        yield from (f"  | {line}" for line in _last_lines(tail))
    if job.state in FAILURES:
        yield from _advice(job, tail)


def _facts(entry: Entry) -> Iterator[tuple[str, str | None]]:
    job, times = entry.job, entry.times
    yield "Command", job.command
    yield "Arguments", job.arguments
    yield "Label", job.label
    yield "Folder", job.folder
    yield "Request", request_of(job)
    waited, ran = show_duration(times.waited), show_duration(times.ran)
    yield "Submitted", f"{show_time(job.submitted)}; it has waited {waited} and run {ran}"
    if job.load is not None:
        yield "Load", f"{job.load:.0%}"
    yield "Waits for", entry.waits_for
    if job.retry_of:
        yield "Retry of", f"job {job.retry_of}"
    if job.retried_as:
        yield "Retried as", f"job {job.retried_as}"
    for attempt in entry.attempts:
        yield f"Attempt {attempt.number}", _describe(attempt, job)
    note = what_happened(job._replace(error=None, cause=None, exit=None, signal=None))
    if note != job.error:
        yield "Note", note
    yield "Error", job.error


def _describe(attempt: AttemptRow, job: Job) -> str:
    text = show_time(attempt.started)
    if attempt.ended:
        text += f" for {show_duration(attempt.ended - attempt.started)}"
    if attempt.paused_seconds >= 1:
        text += f" ({show_duration(attempt.paused_seconds)} of it paused)"
    if attempt.number == job.attempts and job.gpus:
        text += f" on GPU {','.join(map(str, job.gpus))}"
    peak = "?" if attempt.peak is None else show(attempt.peak)
    text += f", {peak} of {show(attempt.budget)}"
    code = -attempt.signal if attempt.signal else attempt.exit
    if attempt.outcome == "out_of_memory":
        return f"{text}; it ran out of memory"
    return text if code is None else f"{text}; it {describe_code(code)}"


def _paragraph(title: str, text: str) -> str:
    return textwrap.fill(
        inert(text, None),
        min(max(shutil.get_terminal_size().columns, 40), 100),
        initial_indent=f"{title:{_TITLE_WIDTH}}",
        subsequent_indent=" " * _TITLE_WIDTH,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _read_tail(path: str) -> str:
    try:
        with open(path, "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - _TAIL))
            return log.read(_TAIL).decode(errors="replace")
    except FileNotFoundError:
        return ""


def _last_lines(text: str) -> list[str]:
    """Of a progress bar that has redrawn its line, only the last state is shown."""
    last = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]
    last = [line for line in last if line.strip()][-_LAST_LINES:]
    return [inert(re.sub(_COLOUR, "", line).expandtabs(), _LONGEST_LINE) for line in last]


def _advice(job: Job, tail: str) -> Iterator[str]:
    from ..._explain import explain

    causes = explain(f"{tail}\n{job.error or ''}")
    # The recorded cause was chosen among errors that the job did not handle.
    recorded = [cause for cause in causes if cause.cause == job.cause]
    if recorded:
        cause = recorded[0]
        yield _paragraph("Cause", cause.cause)
        yield _paragraph("Check", cause.check)
        yield _paragraph("Fix", with_flags(cause.fix) if job.argv else cause.fix)
    elif job.cause:
        yield _paragraph("Cause", job.cause)
    if job.argv and not job.retried_as:
        yield _paragraph("Retry", f"gpusession retry {job.id}{_change_to_suggest(job)}")


def _change_to_suggest(job: Job) -> str:
    if job.cause == "own_out_of_memory" and (job.options or {}).get("mem"):
        return " --mem SIZE"
    return " --max-time TIME" if job.state is State.TIMEOUT else ""
