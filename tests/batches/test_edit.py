"""``gpusession edit``."""

import contextlib
import itertools
import sqlite3

import pytest

from gpusession._store import jobs
from gpusession._store.database import Store
from gpusession._store.folder import StateFolder
from gpusession._store.jobs import LeaseFigures
from gpusession._store.recorder import SubmittedJobRecorder
from testbed.standin import GiB

from .shortcuts import (
    column,
    counted,
    lines,
    output,
    said,
    starts,
    until,
    wait_for_state,
    wait_in_line,
)

slow = pytest.mark.slow


def test_jobs_start_in_the_order_that_the_history_has_foretold(lab):
    holder = lab.colleague()
    counted(lab, 4)
    counted(lab, 3)
    output(lab, "edit", "4-5", "--next")
    output(lab, "edit", 7, "--next")
    output(lab, "edit", 1, "--priority", "low")
    output(lab, "edit", 3, 4, "--max-time", "1:00:00")  # This moves neither of them.
    assert column(lab, "id", "--queued") == [7, 4, 5, 2, 3, 6, 1]
    wait_in_line(lab, 7)
    holder.kill()
    output(lab, "wait")
    assert starts(lab) == [7, 4, 5, 2, 3, 6, 1]


@slow
def test_a_resized_job_keeps_its_id_its_turn_and_its_dependants(lab):
    holder = lab.colleague()
    counted(lab, 3, "--mem", "20G")
    counted(lab, 1, "--after", 3)
    output(lab, "edit", 3, "--mem", "14G")
    output(lab, "edit", 2, "--mem", "all")
    assert column(lab, "request", "--queued") == ["20G", "all", "14G", "all"]
    holder.kill()
    output(lab, "wait")
    assert starts(lab) == [1, 2, 3, 4]
    first, second, third, _ = column(lab, "memory")
    assert (first, third) == (20 * GiB, 14 * GiB)
    assert second > 23 * GiB


@slow
def test_a_job_that_stands_in_line_starts_once_it_is_small_enough(lab):
    lab.colleague("'10GiB'")
    lab.submit("--mem", "20G", "sleep", 600)
    wait_in_line(lab, 1)
    output(lab, "edit", 1, "--mem", "4G", "--max-time", "0.2")
    output(lab, "wait", code=1)
    assert column(lab, "state") == ["timeout"]


@slow
def test_a_held_job_is_passed_over_until_it_is_released(lab):
    holder = lab.colleague()
    counted(lab, 2)
    wait_in_line(lab, 1)
    output(lab, "edit", 1, "--hold")
    holder.kill()
    wait_for_state(lab, 2, "done")
    assert [(job["state"], job["held"]) for job in lab.history(1)] == [("queued", True)]
    assert "`gpusession edit 1 --release`" in output(lab, "status")
    output(lab, "edit", 1, "--release")
    output(lab, "wait")
    assert starts(lab) == [2, 1]


@pytest.mark.parametrize("change", [["--hold"], ["--mem", "4G"]])
def test_a_lease_that_is_granted_as_its_job_is_edited_is_not_used(lab, change):
    """A supervisor that has its lease no longer heeds the runner, so the store has to refuse."""
    lab.colleague()
    counted(lab, 1, "--mem", "20G")
    folder = StateFolder(str(lab.state))
    [as_read_before] = Store(folder).read(lambda db: jobs.by_ids(db, [1]))
    output(lab, "edit", 1, *change)
    recorder = SubmittedJobRecorder(as_read_before, folder)
    has_started = recorder.start_attempt(LeaseFigures("job", [0], ["GPU-0"], 20 * GiB, None, False))
    recorder.token.close()
    assert not has_started
    assert lab.states() == {1: "queued"}


@slow
def test_jobs_that_have_started_are_named_and_left_alone(lab):
    lines(lab, until("gate"), "true", options=["--mem", "20G"])
    wait_for_state(lab, 1, "running")
    message = said(lab, "edit", "--batch", 1, "--mem", "19G")
    assert "changed job 2." in message
    assert "job 1, which had already started" in message
    assert "had already started" in said(lab, "edit", 1, 2, "--hold", code=1)
    assert [(job["request"], job["held"]) for job in lab.history()] == [
        ("20G", False),
        ("19G", True),
    ]


@slow
def test_a_batch_at_its_max_running_keeps_no_other_job_waiting(lab):
    lines(lab, until("gate"), "true", options=["--mem", "20G", "--max-running", 1])
    wait_for_state(lab, 1, "running")
    lab.submit("--mem", "20G", "true")
    assert column(lab, "waits_for", "--queued") == ["--max-running 1", "room"]


@slow
def test_max_running_counts_the_whole_submit(lab):
    lines(lab, *[f"{until('gate')}; sleep 0.3"] * 4, options=["--mem", "2G", "--max-running", 1])
    wait_for_state(lab, 1, "running")
    output(lab, "edit", 2, "--mem", "3G")
    output(lab, "edit", 4, "--mem", "4G", "--next")
    assert column(lab, "waits_for", "--queued")[0] == "--max-running 1"
    (lab.folder / "gate").touch()
    output(lab, "wait")
    found = sorted(lab.history("--batch", 4), key=lambda job: job["started"])
    assert [job["id"] for job in found] == [1, 4, 2, 3]
    for earlier, later in itertools.pairwise(found):
        assert earlier["ended"] <= later["started"]


@slow
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (["--mem", "100G", "--next"], "can never give"),
        (["--max-time", "soon", "--hold"], "--max-time 'soon'"),
        (["--hold", "--release"], "not allowed with"),
        ([], "No change"),
    ],
)
def test_an_edit_that_is_refused_changes_nothing(lab, change, problem):
    lab.colleague()
    counted(lab, 2, "--mem", "8G")
    assert problem in said(lab, "edit", 2, *change, code=2)
    queued = [(job["id"], job["request"], job["held"]) for job in lab.history("--queued")]
    assert queued == [(1, "8G", False), (2, "8G", False)]


@slow
def test_no_environment_outlives_the_jobs_of_an_edited_batch(lab):
    holder = lab.colleague()
    counted(lab, 2, "--notify", "true")
    output(lab, "edit", "1-2", "--hold")
    output(lab, "edit", "1-2", "--release")
    holder.kill()
    output(lab, "wait")
    with contextlib.closing(sqlite3.connect(lab.state / "jobs.db", timeout=30)) as db:
        with db:
            db.execute("UPDATE jobs SET ended = 1")
        lab.submit("true")
        counts = "SELECT COUNT(*) FROM batches UNION ALL SELECT COUNT(*) FROM parts"
        assert db.execute(counts).fetchall() == [(1,), (0,)]
        assert db.execute("SELECT * FROM notifications").fetchall() == []
