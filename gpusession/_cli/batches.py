"""What `submit` and `retry` share: the options of a batch as a whole, and printing its ids."""

import argparse
from collections.abc import Sequence

from .._caps import console
from .._core.request import parse_count
from .._queue.submitting import Draft, Scheduling
from ..errors import InvalidRequestError
from .output import discard_output, replace_unencodable

#: The largest number that the store can hold.
_MOST_RUNNING = 2**63 - 1


def add_scheduling(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--next", action="store_true", help="go ahead of your other jobs")
    add("--max-running", type=int, metavar="N", help="run at most N of these jobs at one time")
    add("--notify", metavar="CMD", help="a shell command to run at the end, which reads a summary")
    add("--dry-run", action="store_true", help="print the commands, and queue nothing")


def scheduling_of(parsed: argparse.Namespace) -> Scheduling:
    if parsed.notify is not None and not parsed.notify.strip():
        raise InvalidRequestError("--notify is empty.", fix="Give a shell command, in quotes.")
    return Scheduling(parsed.next, _max_running(parsed.max_running), parsed.notify)


def _max_running(given: int | None) -> int | None:
    if given is None:
        return None
    if given > _MOST_RUNNING:
        raise InvalidRequestError(
            f"--max-running is too large: {given}.", fix="Leave it out for no limit."
        )
    return parse_count("--max-running", given)


def print_commands(drafts: Sequence[Draft]) -> None:
    replace_unencodable()
    for draft in drafts:
        print(draft.command.text)


def print_ids(ids: Sequence[int]) -> None:
    try:
        print(*ids, sep="\n", flush=True)
    except OSError:  # The exit code must not suggest that they are still to be submitted.
        console.say(f"the jobs from {ids[0]} on are queued, but their ids could not be printed.")
        discard_output()
