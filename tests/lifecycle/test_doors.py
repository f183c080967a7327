"""The same event is recorded in the same way, through whichever door the job has come."""

import itertools
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple
from unittest.mock import ANY

import pytest

from gpusession._parking import by_hand
from gpusession._store.database import Store
from gpusession._store.folder import StateFolder
from testbed.lab import eventually
from testbed.standin import GiB

from .doors import Block, Pipeline, Run, RunWithLog, Session, Submit, Task
from .store import ENDED

QUEUE = Submit, Pipeline
ACQUIRE = Block, Session
LAUNCHERS = Run, Task, *QUEUE
FOREGROUND = Run, Task, *ACQUIRE
WITH_A_LOG = RunWithLog, *QUEUE
EVERY_DOOR = *LAUNCHERS, *ACQUIRE

#: Python would notice a Ctrl-C that comes just before one long sleep only after it.
SLEEP = "for _ in range(6000):\n    time.sleep(0.1)"
PRINT_AND_EXIT = "print('loading\\nno data', file=sys.stderr)\nsys.exit(3)"
AUTO = {"mem": "auto"}
OUT_OF_MEMORY = "testbed.capped.OutOfMemoryError: CUDA out of memory."


# What is done before the job is made.


def fill_the_gpu(lab):
    lab.colleague()


def teach_a_small_size(lab):
    """Afterwards, "auto" gives the job about 2 GiB."""
    lab.holder("'auto', label='job'", uses=GiB)("dev.usage(); cuda.free(pointer); dev.release()")


def leave_room_for_one_attempt(lab):
    """A retry would take any room that is a quarter larger than its first budget."""
    teach_a_small_size(lab)
    lab.colleague("'20.75GiB'")


# What is done once it has been made.


def let_it_start(door):
    eventually(door.starts)


def let_it_wait(door):
    eventually(lambda: door.lab.status()["queue"])
    if not isinstance(door, QUEUE):  # A worker stands in line before its executor hears of that.
        eventually(lambda: "waiting for" in door.output())


def let_it_be_queued_again(door):
    let_it_start(door)
    door.job_in("queued")
    let_it_wait(door)


def press_ctrl_c(door):
    door.press_ctrl_c()


def cancel(door):
    job = door.job_in("queued", "running", "parked")
    assert door.lab.command("cancel", job.id).returncode == 0


def park(door):
    eventually(lambda: door.lab.machine.used(0))
    # Not through the command, since the start of its Python would count against `max_time`.
    store = Store(StateFolder(str(door.lab.state)))
    assert by_hand.park(store, door.job_in("running").id) is None


def resume_after_six_seconds(door):
    job = door.job_in("parked")
    eventually(lambda: time.time() > job.attempt_rows[0].parked_since + 6)
    (door.lab.folder / "resumed").touch()
    assert door.lab.command("resume", job.id).returncode == 0


def kill_and_read_the_history(door):
    """Nobody is left to record the end of the job, so the next command does."""
    door.job_in("running")
    door.close()
    door.lab.history()


class Event(NamedTuple):
    name: str
    doors: Sequence[type]
    #: The job's own code.
    code: str
    state: str
    #: None is an exit code of null.
    exit: int | None
    #: The `outcome` of each row in `attempts`.
    attempts: Sequence[str]
    #: How its `error` begins. None is no error.
    error: str | None = None
    signal: int | None = None
    options: Mapping[str, object] = {}
    before: Callable | None = None
    steps: Sequence[Callable] = ()
    #: The doors that the default suite tries. The others are slow only in their sum.
    quick: Sequence[type] = ()


# fmt: off
EVENTS = [
    Event("success", EVERY_DOOR, "need(1)", "done", 0, ["done"], quick=[Session]),
    Event("exit-0", EVERY_DOOR, "sys.exit(0)", "done", 0, ["done"], quick=[Task, *ACQUIRE]),
    Event(
        "exit-3", EVERY_DOOR, "sys.exit(3)", "failed", 3, ["failed"],
        error="It exited with code 3.", quick=EVERY_DOOR,
    ),
    Event(
        "exit-with-a-message", [*WITH_A_LOG, Task, *ACQUIRE], "sys.exit('no data')",
        "failed", 1, ["failed"], error="no data", quick=[Block],
    ),
    Event(
        "print-and-exit", WITH_A_LOG, PRINT_AND_EXIT, "failed", 3, ["failed"],
        error="no data", quick=[Submit],
    ),
    Event(
        "print-and-exit-with-no-log", FOREGROUND, PRINT_AND_EXIT, "failed", 3, ["failed"],
        error="It exited with code 3.",
    ),
    Event(
        "exception", EVERY_DOOR, "raise ValueError('the loss is NaN')", "failed", 1, ["failed"],
        error="ValueError: the loss is NaN", quick=[Run, Session],
    ),
    Event(
        "caught-exit", EVERY_DOOR, "try:\n    sys.exit(3)\nexcept SystemExit:\n    pass",
        "done", 0, ["done"],
    ),
    Event(
        "killed", [Run, Submit, Task], "os.kill(os.getpid(), 9)", "failed", None, ["failed"],
        error="It was killed by SIGKILL.", signal=signal.SIGKILL,
    ),
    Event(
        "killed-with-no-launcher", ACQUIRE, SLEEP, "lost", None, ["lost"],
        steps=[let_it_start, kill_and_read_the_history],
    ),
    Event(
        "ctrl-c", FOREGROUND, SLEEP, "cancelled", None, ["cancelled"],
        signal=ANY, steps=[let_it_start, press_ctrl_c], quick=[Run, Block],
    ),
    Event(
        "ctrl-c-in-line", FOREGROUND, SLEEP, "cancelled", None, [],
        before=fill_the_gpu, steps=[let_it_wait, press_ctrl_c], quick=[Task],
    ),
    Event(
        "cancel", EVERY_DOOR, SLEEP, "cancelled", None, ["cancelled"],
        signal=ANY, steps=[let_it_start, cancel], quick=[Task],
    ),
    # Through the other doors, a job has no id until its first wait has ended.
    Event(
        "cancel-in-line", QUEUE, SLEEP, "cancelled", None, [],
        before=fill_the_gpu, steps=[let_it_wait, cancel],
    ),
    Event(
        "cancel-while-parked", LAUNCHERS, "need(1, 600)", "cancelled", None, ["cancelled"],
        signal=signal.SIGKILL, steps=[park, cancel],
    ),
    Event(
        "wait-times-out", EVERY_DOOR, SLEEP, "cancelled", None, [],
        options={"timeout": 0.2}, before=fill_the_gpu, quick=[Run, Block],
    ),
    Event(
        "max-time", LAUNCHERS, SLEEP, "timeout", 124, ["timeout"],
        signal=ANY, options={"max_time": 2}, quick=[Task],
    ),
    Event(
        "parked-for-longer-than-max-time", LAUNCHERS,
        "while not os.path.exists('resumed'):\n    need(1)", "done", 0, ["done"],
        options={"max_time": 5}, steps=[park, resume_after_six_seconds],
    ),
    Event(
        "out-of-memory", EVERY_DOOR, "need(9)", "failed", 1, ["failed"],
        error=OUT_OF_MEMORY,
    ),
    Event(
        "out-of-memory-and-retried", LAUNCHERS, "need(3)", "done", 0, ["out_of_memory", "done"],
        options=AUTO, before=teach_a_small_size, quick=[Pipeline],
    ),
    Event(
        "out-of-memory-with-no-launcher", ACQUIRE, "need(3)", "failed", 1, ["failed"],
        error=OUT_OF_MEMORY, options=AUTO, before=teach_a_small_size,
    ),
    Event(
        "out-of-memory-on-a-whole-gpu", EVERY_DOOR, "need(50)", "failed", 1, ["failed"],
        error=OUT_OF_MEMORY, options=AUTO,
    ),
    Event(
        "waiting-for-the-next-attempt", LAUNCHERS, "need(9)", "queued", None, ["out_of_memory"],
        options=AUTO, before=leave_room_for_one_attempt, steps=[let_it_be_queued_again],
        quick=[Run],
    ),
    Event(
        "cancel-before-the-next-attempt", LAUNCHERS, "need(9)", "cancelled", None,
        ["out_of_memory"],
        options=AUTO, before=leave_room_for_one_attempt, steps=[let_it_be_queued_again, cancel],
    ),
    Event(
        "ctrl-c-before-the-next-attempt", [Run, Task], "need(9)", "cancelled", None,
        ["out_of_memory"], options=AUTO, before=leave_room_for_one_attempt,
        steps=[let_it_be_queued_again, press_ctrl_c],
    ),
]
# fmt: on

CASES = [
    pytest.param(
        event,
        door,
        id=f"{event.name}-{door.__name__.lower()}",
        marks=[] if door in event.quick else [pytest.mark.slow],
    )
    for event in EVENTS
    for door in event.doors
]


@pytest.mark.parametrize(("event", "door_class"), CASES)
def test_an_event_through_a_door(build, request, event, door_class):
    lab = build(1, parking=0.0)
    if event.before:
        event.before(lab)
    door = door_class(lab)
    request.addfinalizer(door.close)

    door.start(event.code, {"mem": "4GiB", "label": "job", **event.options})
    for step in event.steps:
        step(door)
    if event.state in ENDED:
        check_exit_code(door, event)
        eventually(lambda: not lab.detached())

    [job] = door.jobs()
    check_job(job, event)
    check_attempts(job, event, lab)
    if event.state == "timeout":  # The limit may have passed while Python was starting.
        assert job.ended - job.started >= event.options["max_time"]
        assert door.starts() <= 1
    else:
        assert door.starts() == len(event.attempts)


def check_exit_code(door, event):
    """Checks how the program ends that the user has started."""
    code = door.exit_code()
    if isinstance(door, QUEUE):
        assert code == 0, door.output()
    elif isinstance(door, Task):
        # The script asks for the future's result, which raises after any `sys.exit`.
        has_a_result = event.state == "done" and event.name != "exit-0"
        assert (code == 0) == has_a_result, door.output()
    elif event.exit is None:
        assert code != 0, door.output()
    else:
        assert code == event.exit, door.output()


def check_job(job, event):
    assert job.state == event.state
    assert job.exit == event.exit
    assert job.signal == event.signal
    assert (job.ended is not None) == (event.state in ENDED)
    if event.error is None:
        assert job.error is None
    else:
        assert job.error.startswith(event.error)
    assert (job.cause == "own_out_of_memory") == (event.error == OUT_OF_MEMORY)


def check_attempts(job, event, lab):
    attempts = job.attempt_rows
    assert [attempt.outcome for attempt in attempts] == event.attempts
    assert [attempt.number for attempt in attempts] == list(range(1, job.attempts + 1))
    assert job.parks == event.steps.count(park)
    assert sum(attempt.parks for attempt in attempts) == job.parks

    for attempt in attempts:
        assert attempt.uuids == list(lab.machine.uuids)
        assert job.submitted <= attempt.started <= attempt.ended
        assert (attempt.parked_seconds > 0) == (attempt.parks > 0)
        if attempt.outcome == "out_of_memory":
            assert attempt.exit == 1
            assert attempt.error.startswith(OUT_OF_MEMORY)
        else:
            assert attempt.error == job.error
            assert attempt.signal == job.signal
            assert attempt.budget == job.memory
            # The 124 of a time limit is gpusession's. The attempt keeps the process's own code.
            assert attempt.exit == (None if job.state == "timeout" else job.exit)
    for earlier, later in itertools.pairwise(attempts):
        assert earlier.ended <= later.started
        assert earlier.budget < later.budget
