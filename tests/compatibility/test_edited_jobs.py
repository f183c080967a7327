"""The runner and the supervisors of release 46dd17f keep their hands off jobs that were edited."""

import pytest

from testbed.lab import eventually
from testbed.standin import GiB

from .releases import SECOND, TODAY
from .watching import counted, starts, wait_for_states

pytestmark = pytest.mark.slow
#: What a supervisor of that release does to start job 1, once it has its lease.
START = """
from gpusession._history import jobs
from gpusession._history.store import Store, update
from gpusession._jobs.supervisor import _QUEUED
[job] = Store().read(lambda db: jobs.by_ids(db, [1]))
fields = {"state": "running", "attempts": job.attempts + 1}
print(Store().write(lambda db: update(db, fields, _QUEUED, job.id, job.submitted)))
"""


@pytest.fixture
def lab(build):
    return build(1)


def submit_two_behind_a_holder(lab):
    holder = lab.colleague()
    lines = f"{counted(lab, 'first')}\n{counted(lab, 'second')}"
    lab.submit("--mem", "20G", "--file", "-", stdin=lines)
    eventually(lambda: lab.status()["queue"])
    return holder


def test_its_runner_passes_a_held_job_over(lab, view):
    released, today = view(SECOND, lab), view(TODAY, lab)
    holder = submit_two_behind_a_holder(released)
    assert today.command("edit", 1, "--hold").returncode == 0
    lab.kill_the_queue()
    holder.kill()
    released.submit("sh", "-c", counted(lab, "third"))
    wait_for_states(lab, {1: "queued", 2: "done", 3: "done"})

    assert today.command("edit", 1, "--release").returncode == 0
    wait_for_states(lab, {1: "done"})
    assert starts(lab)[-1] == "first"
    assert [job["state"] for job in released.history()] == ["done"] * 3


@pytest.mark.parametrize("change", [["--hold"], ["--mem", "4G"]])
def test_its_supervisor_does_not_start_a_job_that_was_edited_while_it_waited(lab, view, change):
    released, today = view(SECOND, lab), view(TODAY, lab)
    submit_two_behind_a_holder(released)
    assert today.command("edit", 1, *change).returncode == 0
    assert released.run("-c", START).stdout == "False\n"
    assert lab.states()[1] == "queued"


def test_an_edit_beneath_its_runner_applies(lab, view):
    released, today = view(SECOND, lab), view(TODAY, lab)
    holder = submit_two_behind_a_holder(released)
    assert today.command("edit", 2, "--mem", "21G", "--next").returncode == 0
    eventually(lambda: [waiter["job"] for waiter in today.status()["queue"]] == [2])
    holder.kill()
    wait_for_states(lab, {1: "done", 2: "done"})
    assert starts(lab) == ["second", "first"]
    assert [job["memory"] for job in today.history()] == [20 * GiB, 21 * GiB]


def test_a_store_that_only_it_has_written_is_read_and_left_as_it_is(lab, view):
    released, today = view(SECOND, lab), view(TODAY, lab)
    submit_two_behind_a_holder(released)
    lab.kill_the_queue()
    before = (lab.state / "jobs.db").read_bytes()
    assert [job["id"] for job in today.history("--queued", "--batch", 2)] == [1, 2]
    assert today.command("history", 1).returncode == 0
    assert today.command("retry", "--failed").returncode == 0
    assert (lab.state / "jobs.db").read_bytes() == before
