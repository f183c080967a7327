"""``gpusession edit``."""

import argparse

from .._caps import console
from .._core.choice import name_jobs
from .._core.lifecycle import Kind
from .._queue import editing
from .._queue.editing import Edit
from .._store.database import Store
from ..errors import InvalidRequestError
from .options import add_changes, add_choice, job_options, required_choice


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpusession edit JOB ... [options]"
    add_choice(parser)
    add_changes(parser, "mem", "priority", "max_time")
    parser.add_argument("--next", action="store_true", help="go ahead of your other jobs")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--hold", dest="held", action="store_const", const=True, help="do not start until released")
    add("--release", dest="held", action="store_const", const=False, help="undo --hold")


def execute(options: argparse.Namespace) -> int:
    choice = required_choice(options)
    change = Edit(job_options(options), options.next, options.held)
    if change == Edit({}):
        raise InvalidRequestError(
            "No change was given.",
            fix="Give --mem, --priority, --max-time, --next, --hold or --release.",
        )
    edited, unchanged = editing.edit(Store(), choice, change)
    if edited:
        console.say(f"changed {name_jobs([job.id for job in edited])}.")
    reasons: dict[str, list[int]] = {}
    for job in unchanged:
        if job.attempts:
            reason = "had already started"
        else:
            reason = (
                "had already ended" if job.kind is Kind.SUBMIT else "did not come from `submit`"
            )
        reasons.setdefault(reason, []).append(job.id)
    for reason, ids in reasons.items():
        console.say(f"not changed: {name_jobs(ids)}, which {reason}.")
    was_named = set(choice.ids).intersection(job.id for job in unchanged)
    return 1 if was_named or not edited else 0
