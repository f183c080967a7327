"""Every command chooses jobs in the same way."""

import sys

import pytest
from hypothesis import given, strategies as st

from gpusession import InvalidRequestError
from gpusession._core.choice import parse_choice, show_ids

from .shortcuts import column, lines, output, said


@given(st.sets(st.integers(1, 60)))
def test_ids_are_shown_as_they_can_be_typed(ids):
    choice = parse_choice(show_ids(ids, most=None).split())
    in_ranges = [id for first, last in choice.ranges for id in range(first, last + 1)]
    assert sorted([*choice.ids, *in_ranges]) == sorted(ids)


@pytest.mark.parametrize(
    ("word", "advice"), [("7-3", "3-7"), ("lr", "--label"), ("3-", "3-7"), ("1..5", "3-7")]
)
def test_a_word_that_chooses_nothing_is_refused(word, advice):
    with pytest.raises(InvalidRequestError, match=advice):
        parse_choice([word])


def test_choices_add_up(lab):
    lab.colleague()
    lines(lab, *["true"] * 3, options=["--label", "lr"])
    lines(lab, *["true"] * 2, options=["--label", "lr2"])
    lines(lab, *["true"] * 4)
    assert column(lab, "id", "--label", "lr", "8-99999999999999999999") == [1, 2, 3, 8, 9]
    assert column(lab, "id", 1, "--batch", 5, "7,9", 1) == [1, 4, 5, 7, 9]

    output(lab, "cancel", "--batch", 4, "9-20")
    assert [id for id, state in lab.states().items() if state == "cancelled"] == [4, 5, 9]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["logs", "wait", "cancel", "retry", "edit --hold"])
def test_a_choice_that_finds_nothing_changes_nothing(lab, command):
    lab.colleague()
    lab.submit("true")
    assert "There is no job 2." in said(lab, *command.split(), 1, 2, code=2)
    assert "No job matches --label rl." in said(lab, *command.split(), "--label", "rl", code=2)
    assert column(lab, "waits_for", "--queued") == ["room"]


@pytest.mark.slow
def test_wait_and_logs_cover_one_of_two_sweeps(lab):
    lines(lab, "echo one", "sleep 0.5; echo two", options=["--mem", "2G"])
    lab.submit("--mem", "2G", "sleep", 600)
    followed = output(lab, "logs", "-f", "--batch", 1)
    assert "==> job 1: echo one <==\n" in followed
    assert "two" in followed.rpartition("==> job 2")[2].splitlines()
    output(lab, "wait", "1-2")
    assert "==>" not in output(lab, "logs", 1)


@pytest.mark.slow
def test_a_job_that_waits_for_its_own_batch_does_not_wait_for_itself(lab):
    lines(lab, "true", f"{sys.executable} -m gpusession wait --batch 1", options=["--mem", "2G"])
    output(lab, "wait")
