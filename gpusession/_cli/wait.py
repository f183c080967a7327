"""``gpusession wait``."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from .._caps import console
from .._core.lifecycle import ENDED, State
from .._queue import control
from .._queue.summary import count_states, what_happened
from .._store import jobs
from .._store.database import Store
from .options import add_choice, choice_of

_MOST_NAMED = 20


def configure(parser: argparse.ArgumentParser) -> None:
    add_choice(parser, "every job that you have submitted and not yet waited for")


def execute(options: argparse.Namespace) -> int:
    store, choice = Store(), choice_of(options)
    with _progress(store) as show_progress:
        found = control.wait(store, choice, show_progress)
    unsuccessful = [job for job in found if job.state is not State.DONE]
    for job in unsuccessful[:_MOST_NAMED]:
        console.say(f"job {job.id}: {job.state}. {what_happened(job)}".rstrip())
    if len(unsuccessful) > _MOST_NAMED:
        more = len(unsuccessful) - _MOST_NAMED
        console.say(f"{more} more did not succeed. See `gpusession history --failed`.")
    if found and _is_on_a_terminal():
        console.say(f"{count_states(job.state for job in found)}.")
    return 1 if unsuccessful else 0


def _is_on_a_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextmanager
def _progress(store: Store) -> Iterator[Callable[[Sequence[int]], None]]:
    """Yields the function that redraws the bar for the jobs with these ids."""
    if not _is_on_a_terminal():
        yield lambda ids: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}")
    terminal = Console(file=sys.stderr, highlight=False)
    with Progress(*columns, console=terminal, transient=True, auto_refresh=False) as progress:
        bar = progress.add_task("", visible=False)

        def show(ids: Sequence[int]) -> None:
            states = list(store.read(lambda db: jobs.states_of(db, ids)).values())
            ended, text = sum(state in ENDED for state in states), count_states(states)
            progress.update(bar, total=len(states), completed=ended, description=text, visible=True)
            progress.refresh()

        yield show
