"""``submit --notify``."""

import psutil
import pytest

from testbed.lab import eventually, kill

from .shortcuts import lines, output, said, until, wait_for_state, wait_in_line

slow = pytest.mark.slow
RECORD = "--notify", "cat >> notified"


def summaries(lab):
    """Returns the first line of each summary that has been sent."""
    path = lab.folder / "notified"
    text = path.read_text() if path.exists() else ""
    return [line for line in text.splitlines() if " ended: " in line]


def test_it_runs_once_at_the_end_with_a_summary_and_no_lease(lab):
    command = 'cat >> notified; echo "$WORD ${GPUSESSION_LEASE-no lease}" >> notified'
    lines(lab, "true", "echo no data; exit 3", options=["--notify", command], WORD="mine")
    eventually(lambda: not lab.detached())
    assert summaries(lab) == ["Jobs 1-2 ended: 1 done, 1 failed."]
    text = (lab.folder / "notified").read_text()
    assert "Its error: no data\n" in text
    assert text.endswith("mine no lease\n")


@slow
def test_it_waits_for_a_held_job_and_follows_its_cancel(lab):
    holder = lab.colleague()
    lines(lab, "true", "true", options=RECORD)
    output(lab, "edit", 1, "--hold")
    holder.kill()
    output(lab, "wait", 2)
    assert summaries(lab) == []
    output(lab, "cancel", 1)
    eventually(lambda: not lab.detached())
    assert summaries(lab) == ["Jobs 1-2 ended: 1 done, 1 cancelled."]


@slow
def test_a_slow_command_holds_up_wait_but_no_job(lab):
    lab.submit("--notify", f"{until('gate')}; sleep 1; cat >> notified", "true")
    wait_for_state(lab, 1, "done")
    lab.submit("touch", "gate")
    output(lab, "wait")
    assert len(summaries(lab)) == 1


@slow
def test_a_command_that_fails_is_reported_and_not_repeated(lab):
    lab.submit("--notify", "cat >> notified; no-such-mailer", "true")
    assert "no-such-mailer: command not found" in said(lab, "wait")
    assert "code 127" in output(lab, "status")
    assert len(summaries(lab)) == 1


@slow
def test_it_is_sent_after_a_reboot(lab):
    lab.colleague()
    lab.submit(*RECORD, "true")
    wait_in_line(lab, 1)
    lab.kill_the_queue()
    assert "`gpusession wait` runs it" in said(lab, "cancel", 1)
    output(lab, "wait")
    assert summaries(lab) == ["Job 1 ended: 1 cancelled."]


@slow
@pytest.mark.parametrize("victims", ["runner", "command", "all"])
def test_a_kill_while_it_runs_does_not_lose_it(lab, victims):
    lab.submit("--notify", f"echo $$ >> pid; {until('gate')}; cat >> notified", "true")
    pid_file = lab.folder / "pid"
    command = psutil.Process(int(eventually(lambda: pid_file.exists() and pid_file.read_text())))
    if victims == "all":
        lab.kill_the_queue()
    else:
        kill([command if victims == "command" else command.parent().parent()])
    lab.submit("sh", "-c", "sleep 0.5; touch gate")  # Its runner finds the command unsent.
    eventually(lambda: not lab.detached())
    assert summaries(lab) == ["Job 1 ended: 1 done."]
