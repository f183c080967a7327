"""The history as a table. On a terminal each job gets one line, and elsewhere nothing is cut."""

import shutil
import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.cells import cell_len, set_cell_size

from ..._core.choice import count_jobs
from ..._core.durations import show_duration
from ..._core.lifecycle import State
from ..._core.text import inert
from ..._queue.summary import count_states, name, what_happened
from ..._store.jobs import Job
from .records import Entry, request_of

Row = dict[str, str]

#: The columns that a narrow terminal does without, in the order in which they go.
_OPTIONAL = ("waited", "started", "load", "GPU")
_GAP = "  "
_CUT = "..."
_MOST_REMARK_LINES = 2


def of_jobs(entries: Sequence[Entry]) -> Iterator[str]:
    rows = [_row(entry) for entry in entries]
    heading, *lines = _lines(rows, [entry.job for entry in entries])
    indent = " " * len(f"{max((row['id'] for row in rows), key=len):2}{_GAP}")
    yield heading
    for entry, line in zip(entries, lines, strict=True):
        yield line
        yield from _remark(entry.job, indent)
    yield _totals(entries)


def of_queued(entries: Sequence[Entry]) -> Iterator[str]:
    rows = [
        {
            "id": str(job.id),
            "waited": show_duration(times.waited),
            "request": request_of(job) or "",
            "waits for": waits_for or "",
        }
        for job, _, times, waits_for in entries
    ]
    yield from _lines(rows, [entry.job for entry in entries])
    held = sum(entry.job.held for entry in entries)
    yield f"{count_jobs(len(entries))} queued" + (f", {held} of them held." if held else ".")


def _row(entry: Entry) -> Row:
    job, times = entry.job, entry.times
    peak = "?" if job.peak is None else f"{job.peak / 2**30:.1f}"
    return {
        "id": str(job.id),
        "state": "held" if job.held else str(job.state),
        "started": time.strftime("%m-%d %H:%M", time.localtime(job.started)) if job.started else "",
        "waited": show_duration(times.waited),
        "ran": show_duration(times.ran) if job.started else "",
        "GPU": ",".join(map(str, job.gpus or ())),
        "peak/budget": f"{peak}/{job.memory / 2**30:.1f}G" if job.memory else "",
        "load": "" if job.load is None else f"{job.load:.0%}",
    }


def _totals(entries: Sequence[Entry]) -> str:
    states = count_states(entry.job.state for entry in entries)
    ran = show_duration(sum(entry.times.ran for entry in entries))
    text = f"{count_jobs(len(entries))}: {states}. Time run: {ran}."
    if _terminal_width() and (simulated := sum(entry.job.simulated for entry in entries)):
        text += f" Simulated: {'all' if simulated == len(entries) else simulated}."
    return text


def _terminal_width() -> int | None:
    return max(shutil.get_terminal_size().columns, 40) if sys.stdout.isatty() else None


def _lines(rows: Sequence[Row], found: Sequence[Job]) -> Iterator[str]:
    """Yields the heading and a line for each row, with the job's command in a last column."""
    widths = {title: max(len(title), *(len(row[title]) for row in rows)) for title in rows[0]}
    names = [name(job) for job in found]
    if terminal := _terminal_width():

        def room() -> int:
            return terminal - sum(width + len(_GAP) for width in widths.values())

        longest = max(map(cell_len, names))
        for title in _OPTIONAL:
            if longest > room():
                widths.pop(title, None)
        names = _fit(names, found, max(room(), len("command")))
    else:
        names = [
            f"{text} (simulated)" if job.simulated else text
            for text, job in zip(names, found, strict=True)
        ]
    heading = {title: title for title in widths}
    for row, text in zip([heading, *rows], ["command", *names], strict=True):
        yield _GAP.join([*(row[title].ljust(width) for title, width in widths.items()), text])


def _fit(names: Sequence[str], found: Sequence[Job], width: int) -> list[str]:
    """Shortens the commands that are too long, and keeps what tells the jobs of a sweep apart."""
    alike: dict[object, list[int]] = defaultdict(list)
    for index, (text, job) in enumerate(zip(names, found, strict=True)):
        alike[job.origin or job.label, text.count(" ")].append(index)
    fitted = list(names)
    for indices in alike.values():
        if any(cell_len(names[index]) > width for index in indices):
            shortened = _without_shared_words([names[index].split(" ") for index in indices])
            for index, text in zip(indices, shortened, strict=True):
                fitted[index] = _cut_middle(text, width)
    return fitted


def _without_shared_words(commands: Sequence[Sequence[str]]) -> list[str]:
    """The commands have equally many words. The option before a word that differs is kept."""
    differs = [len(set(words)) > 1 for words in zip(*commands, strict=True)]
    if not any(differs):
        return [" ".join(words) for words in commands]
    is_kept = [
        own or (following and word.startswith("-"))
        for word, own, following in zip(commands[0], differs, [*differs[1:], False], strict=True)
    ]
    shortened = []
    for words in commands:
        runs = groupby(zip(words, is_kept, strict=True), key=lambda pair: pair[1])
        parts = [" ".join(word for word, _ in run) if kept else _CUT for kept, run in runs]
        shortened.append(" ".join(parts))
    return shortened


def _cut_middle(text: str, width: int) -> str:
    """Keeps more of the end, where the arguments are."""
    if cell_len(text) <= width:
        return text
    head = (width - len(_CUT)) // 3
    tail = set_cell_size(text[::-1], width - len(_CUT) - head)[::-1]
    return f"{set_cell_size(text, head)}{_CUT}{tail}"


def _remark(job: Job, indent: str) -> list[str]:
    links = [f"Retry of {job.retry_of}."] if job.retry_of else []
    if job.retried_as:
        links.append(f"Retried as {job.retried_as}.")
    terminal = _terminal_width()
    if terminal is None:
        text = " ".join(filter(None, [what_happened(job), *links]))
        return [indent + text] if text else []
    # The error is what a reader looks for, and `history ID` has the rest.
    text = inert(job.error, None) if job.state is State.FAILED and job.error else what_happened(job)
    if job.retried_as:
        text = f"{links[-1]} {text}"
    return textwrap.wrap(
        text,
        terminal,
        initial_indent=indent,
        subsequent_indent=indent,
        max_lines=_MOST_REMARK_LINES,
        placeholder=f" {_CUT}",
    )
