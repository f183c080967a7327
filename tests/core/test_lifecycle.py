"""What the end of an attempt means, and which errors are a job's own lack of memory."""

import ast
import re
import signal
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

import gpusession
from gpusession._core import lifecycle
from gpusession._core.lifecycle import Ending, Finish, Retry, State, Stop, conclude
from gpusession._core.out_of_memory import is_own_out_of_memory, last_error

endings = st.builds(
    Ending,
    code=st.none() | st.integers(-31, 255),
    stop=st.none() | st.sampled_from(Stop),
    note=st.none() | st.just("A note."),
    error=st.none() | st.just("ValueError: no"),
    out_of_memory=st.booleans(),
    budget_to_exceed=st.none() | st.just(2**30),
)


@pytest.mark.parametrize(
    ("ending", "state", "exit"),
    [
        (Ending(0), State.DONE, 0),
        (Ending(3), State.FAILED, 3),
        (Ending(-signal.SIGKILL), State.FAILED, None),
        (Ending(-signal.SIGINT), State.CANCELLED, None),
        (Ending(0, Stop.CTRL_C), State.CANCELLED, 0),
        (Ending(stop=Stop.WAIT_TIMEOUT), State.CANCELLED, None),
        (Ending(0, Stop.TIME_LIMIT), State.TIMEOUT, 124),
        (Ending(0, Stop.STRICT), State.FAILED, 125),
        (Ending(1, out_of_memory=True), State.FAILED, 1),
    ],
)
def test_the_state_and_the_exit_code(ending, state, exit):
    assert conclude(ending)[:2] == (state, exit)


@given(endings)
def test_a_job_is_retried_only_for_its_own_lack_of_memory_and_if_nobody_has_ended_it(ending):
    has_failed = ending.code or (ending.code is None and ending.error)
    is_left_alone = ending.stop is None and ending.code != -signal.SIGINT
    is_due = has_failed and is_left_alone and ending.out_of_memory and ending.budget_to_exceed
    assert isinstance(conclude(ending), Retry) == bool(is_due)


@given(endings)
def test_a_cancel_outweighs_everything(ending):
    assert conclude(ending, cancel_requested=True).state is State.CANCELLED


@given(endings)
def test_a_job_that_went_wrong_never_shows_the_code_of_a_success(ending):
    finish = conclude(ending._replace(budget_to_exceed=None))
    assert isinstance(finish, Finish)
    assert not (finish.state in lifecycle.FAILURES and finish.exit == 0)
    assert (finish.error is not None) == (finish.state is State.FAILED)


@pytest.mark.parametrize("state", sorted(lifecycle.ENDED - {State.LOST}))
def test_an_end_that_was_seen_is_final(state):
    assert not any(lifecycle.can_move(state, other) for other in State)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("ValueError: no\nand more", "ValueError: no"),
        ('  File "a.py", line 1\n    x =\nSyntaxError: invalid', "SyntaxError: invalid"),
        ("RuntimeError:\n  the real reason", "RuntimeError: the real reason"),
        ("\n \n", None),
    ],
)
def test_the_line_of_an_error(text, line):
    assert lifecycle.error_line(text) == line


TORCH = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total "
    "capacity of 80.00 GiB of which {} GiB is free. 8.00 GiB allowed; Of the allocated memory {} "
    "GiB is allocated by PyTorch"
)


@pytest.mark.parametrize(
    ("error", "at_limit", "is_own"),
    [
        (TORCH.format(60, 7), False, True),
        (TORCH.format(1, 3), False, False),  # A neighbour has filled the card.
        ("JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying", False, True),
        ("RuntimeError: CUDA error: out of memory", False, False),
        ("RuntimeError: CUDA error: out of memory", True, True),
        ("MemoryError: Unable to allocate 80 GiB for an array", True, False),
    ],
)
def test_whose_lack_of_memory_it_is(error, at_limit, is_own):
    assert is_own_out_of_memory(error, at_limit=at_limit) == is_own


def test_the_last_error_skips_what_libraries_print_on_their_way_out():
    assert last_error("epoch 1\nValueError: no\nwandb: synced\n").startswith("ValueError: no")


def test_no_sql_stands_outside_the_store_and_the_usage_file():
    package = Path(gpusession.__file__).parent
    statement = re.compile(r"\b(SELECT .*FROM|INSERT INTO|UPDATE \w+ SET|DELETE FROM|PRAGMA)\b")
    with_sql = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and statement.search(str(node.value))
    }
    outside = {path for path in with_sql if not path.startswith("_store/")}
    assert outside == {"_usage/file.py", "_usage/recording.py", "_usage/totals.py"}
