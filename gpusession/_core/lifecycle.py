"""The life of a job: its states, the moves between them, and what the end of an attempt means.

`gpusession run`, `gpusession submit`, `Executor` and a plain `acquire` are four ways to make a job.
From there on, every job has the same life:

                 the lease is granted              it gives way
        QUEUED ------------------------> RUNNING --------------> PARKED
          |    <------------------------    |    <--------------   |
          |      it ran out of memory,      |      it comes back   |
          |      and "auto" has more        |                      |
          v                                 v                      v
        DONE, FAILED, CANCELLED, TIMEOUT or LOST, as `conclude` decides

A job is queued while it waits for a lease. Each grant begins an *attempt*, which lasts until the
job's process ends, or for `acquire` until its session does. Whoever has watched the attempt writes
down what happened as an `Ending`. A wait that ends without a grant is written down in the same way.
`conclude` turns the ending into a `Finish` or a `Retry`, and nothing else decides that.

After a `Retry`, whoever has started the job starts it again: `run`, the `Executor`, or the queue's
runner. A plain `acquire` is never retried. A task also goes back to QUEUED, with no attempt
counted, if its launcher is stopped between the grant and the task's start.

A job that is cancelled while it runs goes on being RUNNING until its processes are gone. If nobody
is left who could write down its ending, the runner or a command such as `history` finds it LOST.
That is the only end that can be corrected, by a launcher which turns out to be alive.

This module only decides. `_launch.attempt` starts, watches and ends the process, and
`_store.transitions` has one function for each arrow above.
"""

import enum
import signal
from typing import NamedTuple

from .sizes import show
from .sizing import Outcome

#: The exit codes that gpusession gives a job, which are those of the `timeout` command. The first
#: is for ``max_time``. A job whose wait has timed out never ran, and has no code.
TIMED_OUT, FAILURE, CANNOT_RUN, NOT_FOUND = 124, 125, 126, 127
_LONGEST_ERROR = 500


class _Word(str, enum.Enum):
    """A member is stored and printed as its value."""

    def __str__(self) -> str:
        return str(self.value)


class Kind(_Word):
    """How a job was made."""

    RUN = "run"
    SUBMIT = "submit"
    TASK = "task"
    SESSION = "session"


class State(_Word):
    QUEUED = "queued"
    RUNNING = "running"
    PARKED = "parked"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    LOST = "lost"


#: An attempt is under way.
ACTIVE = frozenset({State.RUNNING, State.PARKED})
#: The job went wrong, and not because its owner ended it.
FAILURES = frozenset({State.FAILED, State.TIMEOUT, State.LOST})
ENDED = FAILURES | {State.DONE, State.CANCELLED}

_MOVES: dict[State, frozenset[State]] = {
    State.QUEUED: frozenset({State.RUNNING, State.FAILED, State.CANCELLED, State.LOST}),
    State.RUNNING: ENDED | {State.PARKED, State.QUEUED},
    # A parked job's launcher may be unable to record its return, and then record only its end.
    State.PARKED: ENDED | {State.RUNNING, State.QUEUED},
    # A job whose token file was deleted looks lost. Its launcher may yet tell how it ended.
    State.LOST: ENDED - {State.LOST},
}


def can_move(old: State, new: State) -> bool:
    return new in _MOVES.get(old, ())


class Stop(enum.Enum):
    """What ended a job, if it did not end by itself."""

    CANCEL = enum.auto()
    CTRL_C = enum.auto()
    #: Its ``timeout`` passed while it waited for a lease.
    WAIT_TIMEOUT = enum.auto()
    #: The job that it was to follow did not succeed.
    DEPENDENCY = enum.auto()
    #: It has run for its ``max_time``. Time in which it was parked or stopped does not count.
    TIME_LIMIT = enum.auto()
    #: It left its budget or its GPU under ``--strict``.
    STRICT = enum.auto()
    #: gpusession could not start it or could not restore it, or has itself failed.
    FAULT = enum.auto()
    #: Its launcher was told to stop, or has vanished along with the job.
    LAUNCHER_GONE = enum.auto()


_STATE_AFTER = {
    Stop.CANCEL: State.CANCELLED,
    Stop.CTRL_C: State.CANCELLED,
    Stop.WAIT_TIMEOUT: State.CANCELLED,
    Stop.DEPENDENCY: State.CANCELLED,
    Stop.TIME_LIMIT: State.TIMEOUT,
    Stop.STRICT: State.FAILED,
    Stop.FAULT: State.FAILED,
    Stop.LAUNCHER_GONE: State.LOST,
}


class Ending(NamedTuple):
    """The facts about the end of an attempt, or of a wait."""

    #: The exit code, or minus the number of the signal that killed it. None if there is none.
    code: int | None = None
    stop: Stop | None = None
    #: What gpusession has to say about it, in whole sentences.
    note: str | None = None
    #: The last line of its exception, or else the last line that it printed.
    error: str | None = None
    #: The likely cause of that error, as `explain` names it.
    cause: str | None = None
    #: Whether its own lack of GPU memory was the last thing that happened to it.
    out_of_memory: bool = False
    #: Its budget, if ``mem="auto"`` chose that, has more to give, and may start the job again.
    budget_to_exceed: int | None = None


class Finish(NamedTuple):
    """The job has ended for good."""

    state: State
    exit: int | None = None
    signal: int | None = None
    note: str | None = None
    error: str | None = None
    cause: str | None = None


class Retry(NamedTuple):
    """The job is queued again, and will ask for more than *too_little* bytes."""

    too_little: int

    @property
    def note(self) -> str:
        return f"It ran out of memory with {show(self.too_little)}, so it is queued again."


Conclusion = Finish | Retry


def conclude(ending: Ending, *, cancel_requested: bool = False) -> Conclusion:
    """Decides what becomes of a job. A `cancel` outweighs whatever else has happened."""
    code, stop = ending.code, ending.stop
    if cancel_requested:
        stop = Stop.CANCEL
    elif stop is None and code == -signal.SIGINT:
        stop = Stop.CTRL_C

    if stop is not None:
        state = _STATE_AFTER[stop]
    elif code == 0 or (code is None and ending.error is None):  # Not every system tells the code.
        state = State.DONE
    elif ending.out_of_memory and ending.budget_to_exceed:
        return Retry(ending.budget_to_exceed)
    else:
        state = State.FAILED

    exit, signal_number = split_code(code)
    if state is State.TIMEOUT:
        exit = TIMED_OUT
    elif exit == 0 and state in FAILURES:  # It did not finish, however politely it left.
        exit = FAILURE

    if state is not State.FAILED:
        return Finish(state, exit, signal_number, ending.note)
    error = ending.error or ending.note or f"It {describe_code(code)}."
    cause = "own_out_of_memory" if ending.out_of_memory else ending.cause
    return Finish(state, exit, signal_number, ending.note, error, cause)


def outcome_for_sizing(ending: Ending) -> Outcome:
    """Returns what ``mem="auto"`` may learn. Only a clean success can lower a job's size."""
    if ending.stop is not None:
        return "other"
    if ending.out_of_memory:
        return "out_of_memory"
    if not ending.code and ending.error is None:
        return "done"
    return "other"


def error_line(text: str) -> str | None:
    """Returns the line of an exception's text that names it and begins its message."""
    lines = [line for line in text.splitlines() if line.strip()]
    # A syntax error quotes the code first, indented.
    start = next((n for n, line in enumerate(lines) if not line[0].isspace()), 0)
    first, *rest = lines[start:] or [""]
    if first.rstrip().endswith(":") and rest:
        first = f"{first.rstrip()} {rest[0].strip()}"
    return first.strip()[:_LONGEST_ERROR] or None


def split_code(code: int | None) -> tuple[int | None, int | None]:
    """Returns the exit code and the signal, of which at most one is not None."""
    if code is not None and code < 0:
        return None, -code
    return code, None


def describe_code(code: int | None) -> str:
    """Says how a process ended, as the predicate of a sentence."""
    if code is None:
        return "has died"
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"
