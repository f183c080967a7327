"""What the end of a run shows of its job's need. Above all, whether it ran out of memory."""

import functools
import re
import sys
import time

from .._boot._gpusession_reports import LastWords, describe_error
from .._core.sizing import Outcome, Run
from .._history.needs import Lesson
from .grant import Grant
from .notice import ipython

#: Seconds. An error that was printed longer before the end did not cause it.
JUST_BEFORE = 60
_OUT_OF_MEMORY = r"(?i)out.?of.?memory|OOM when allocating"
#: Lines that continue such an error, or that libraries print on the way out.
_AFTERWORD = (
    r"\s|-*$|\[Op:|Hint:|Search for `cuda|CUDA kernel errors|For debugging consider|Compile with `"
    r"|For simplicity, JAX|Set the environment variable HYDRA|wandb:|gpusession:|srun:"
    r"|.*(destroy_process_group|resource_tracker)"
)


def lesson_of(grant: Grant, outcome: Outcome) -> Lesson | None:
    identity = grant.claim.request.identity
    if not grant.lease or not identity or grant.lease.machine.simulated:
        return None
    summary = grant.lease.summary()
    run = Run(outcome, summary["memory"], summary["peak"] or 0)
    return Lesson(identity, run) if run.peak or outcome == "out_of_memory" else None


@functools.cache
def listen() -> LastWords:
    """A script with no `with` cannot be asked for its exit code, so its last words have to do."""
    return LastWords(listen=True)


def outcome_of(error: BaseException | None, grant: Grant) -> Outcome:
    """For a session or a task, which *error* has ended."""
    if isinstance(error, SystemExit) and not error.code:
        return "done"
    if isinstance(error, SystemExit):  # A program that logs its error exits from the handler.
        error = error.__context__ or error
    # A notebook goes on after an error, and keeps the latest one here.
    latest = error or (getattr(sys, "last_value", None) if ipython() else None)
    text = describe_error(latest) if latest else ""
    if not text and grant.is_ended_by_exit and grant.claim.request.auto:
        text = last_error(listen().tail) if time.time() - listen().written_at < JUST_BEFORE else ""
    if ran_out_of_memory(text, grant):
        return "out_of_memory"
    return "done" if error is None else "other"


def last_error(output: str) -> str:
    """The last thing that a program has said, with the lines that belong to it."""
    lines = output.splitlines()[-40:]
    said = [n for n, line in enumerate(lines) if not re.match(_AFTERWORD, line)]
    return "\n".join(lines[said[-1] :] if said else lines)


def ran_out_of_memory(error: str, grant: Grant) -> bool:
    """Whether the text of an error says that the job itself, and no neighbour, was too large."""
    if not re.search(_OUT_OF_MEMORY, error):
        return False
    from .._explain import explain

    causes = [cause.cause for cause in explain(error)]
    # CUDA's bare message blames nobody. It is ours if the driver limits us, or we took too much.
    at_limit = grant.claim.request.mps or bool(grant.lease and grant.lease.meter.overrun)
    return "own_out_of_memory" in (causes if at_limit else causes[:1])
