"""What the end of a run shows of its job's need. Above all, whether it ran out of memory."""

import functools
import re
import sys
import time
from typing import Any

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


def lesson_of(grant: Grant, outcome: Outcome, part: int = 0) -> Lesson | None:
    """*part* is the largest sub-lease that the job has asked for by size, used or not."""
    identity = grant.claim.request.identity
    if not grant.lease or not identity or grant.lease.machine.simulated:
        return None
    summary = grant.lease.summary()
    run = Run(outcome, summary["memory"], max(summary["peak"] or 0, part))
    return Lesson(identity, run) if run.peak or outcome == "out_of_memory" else None


class _Exit(LastWords):
    """A script with no `with` does not tell us its exit code, so its last acts are noted."""

    def __init__(self) -> None:
        super().__init__(listen=True)
        self._exit, self._code, self._exited_at = sys.exit, object(), 0.0
        sys.exit = self._note_exit  # type: ignore[assignment]

    def _note_exit(self, code: Any = None, /) -> None:
        self._code, self._exited_at = code, time.time()
        self._exit(code)

    def error(self) -> SystemExit | None:
        """A call that lies further back has been caught."""
        return SystemExit(self._code) if time.time() - self._exited_at < 5 else None

    def last_error(self) -> str:
        return last_error(self.tail) if time.time() - self.written_at < JUST_BEFORE else ""


listen = functools.cache(_Exit)


def outcome_of(error: BaseException | None, grant: Grant) -> Outcome:
    """For a session or a task, which *error* has ended."""
    if isinstance(error, SystemExit) and not error.code:
        return "done"
    texts = []
    if grant.is_ended_by_exit and grant.claim.request.auto and not isinstance(error, Exception):
        texts.append(listen().last_error())
    elif isinstance(error, SystemExit):  # A program that logs its error exits from the handler.
        texts.append(describe_error(error.__context__ or error))
    elif error:
        texts.append(describe_error(error))
    latest = getattr(sys, "last_value", None)
    if error is None and ipython() and latest and id(latest) != grant.earlier_error:
        texts.append(describe_error(latest))  # A notebook goes on after an error.
    if any(ran_out_of_memory(text, grant) for text in texts):
        return "out_of_memory"
    return "done" if error is None else "other"


def last_error(output: str) -> str:
    """The last thing that a program has said, with the lines that belong to it."""
    lines = output.splitlines()[-40:]
    said = [n for n, line in enumerate(lines) if not re.match(_AFTERWORD, line)]
    return "\n".join(lines[said[-1] :] if said else [])


def ran_out_of_memory(error: str, grant: Grant) -> bool:
    """Whether the text of an error says that the job itself, and no neighbour, was too large."""
    if not re.search(_OUT_OF_MEMORY, error):
        return False
    from .._explain import explain

    causes = [cause.cause for cause in explain(error)]
    # CUDA's bare message blames nobody. It is ours if the driver limits us, or we took too much.
    at_limit = grant.claim.request.mps or bool(grant.lease and grant.lease.meter.overrun)
    return "own_out_of_memory" in (causes if at_limit else causes[:1])
