"""``gpusession retry`` and ``submit --again``."""

import subprocess
import sys

import pytest

from testbed.standin import GiB

from .shortcuts import column, ids, lines, output, said, until, wait_for_state

slow = pytest.mark.slow
NEEDS_A_FIX = "test -e fixed"


def test_failures_are_repeated_once_with_the_options_that_are_given(lab):
    lines(lab, NEEDS_A_FIX, "true", "kill -9 $$", options=["--mem", "2G", "--label", "lr"])
    output(lab, "wait", code=1)
    (lab.folder / "fixed").touch()
    assert ids(lab, "retry", "--failed", "--mem", "3G") == [4, 5]
    output(lab, "wait", code=1)
    found = lab.history("--label", "lr")
    assert [job["retried_as"] for job in found] == [4, None, 5, None, None]
    assert [job["retry_of"] for job in found] == [None, None, None, 1, 3]
    assert [(job["state"], job["memory"]) for job in found[3:]] == [
        ("done", 3 * GiB),
        ("failed", 3 * GiB),
    ]
    assert output(lab, "retry", "--failed", "--since", "1h", "--dry-run") == "kill -9 $$\n"


@slow
def test_alone_it_covers_the_latest_batch_that_has_failures(lab):
    for command in (NEEDS_A_FIX, NEEDS_A_FIX, "true"):
        lines(lab, command, command)
    output(lab, "wait", code=1)
    lab.colleague()
    assert column(lab, "retry_of", *ids(lab, "retry", "--failed")) == [3, 4]
    assert column(lab, "retry_of", *ids(lab, "retry", "--failed")) == [1, 2]
    assert "nothing to retry" in said(lab, "retry", "--failed")


@slow
def test_jobs_of_several_submits_keep_their_own_terms_in_one_batch(lab):
    (lab.folder / "other").mkdir()
    line = 'echo "$WORD in ${PWD##*/}"; exit 1'
    lines(lab, line, options=["--mem", "2G"], WORD="first")
    lines(lab, line, options=["--mem", "3G"], WORD="second", cwd=lab.folder / "other")
    output(lab, "wait", code=1)
    assert ids(lab, "retry", "--failed", "--since", "yesterday") == [3, 4]
    output(lab, "wait", code=1)
    assert column(lab, "memory", "--batch", 4) == [2 * GiB, 3 * GiB]
    assert f"first in {lab.folder.name}\n" in output(lab, "logs", 3)
    assert "second in other\n" in output(lab, "logs", 4)


@slow
def test_the_dependants_of_a_failure_follow_its_retry(lab):
    lines(lab, f"sleep 0.3; {NEEDS_A_FIX} && touch a", options=["--mem", "2G"])
    lines(lab, "sleep 0.3; mv a b", options=["--mem", "2G", "--after", 1])
    lines(lab, "mv b c", options=["--mem", "2G", "--after", 2])
    output(lab, "wait", code=1)
    (lab.folder / "fixed").touch()
    assert ids(lab, "retry", "--failed") == [4, 5, 6]
    output(lab, "wait")
    assert (lab.folder / "c").exists()


@slow
def test_a_dependant_of_two_failures_comes_back_with_the_second(lab):
    lines(lab, NEEDS_A_FIX)
    lines(lab, NEEDS_A_FIX)
    lines(lab, "true", options=["--after", 1, "--after", 2])
    output(lab, "wait", code=1)
    lab.colleague()
    assert "left out: job 3" in said(lab, "retry", "--failed")
    assert ids(lab, "retry", "--failed") == [5, 6]
    assert column(lab, "waits_for", 6) == ["jobs 4-5 to succeed"]


@slow
def test_a_job_that_was_cancelled_or_still_runs_is_no_failure(lab):
    lines(lab, until("gate"), "true")
    lines(lab, "true", options=["--after", 2])
    wait_for_state(lab, 1, "running")
    output(lab, "cancel", 2)
    wait_for_state(lab, 3, "cancelled")
    assert ids(lab, "retry", "1-3", "--failed") == []
    assert "left out: job 1." in said(lab, "retry", "1-3")
    assert column(lab, "waits_for", "--queued") == ["room", "job 4 to succeed"]


@slow
def test_two_retries_at_once_repeat_each_failure_once(lab):
    lines(lab, "false", "false")
    output(lab, "wait", code=1)
    lab.colleague()
    argv = [sys.executable, "-m", "gpusession", "retry", "--failed"]
    for process in [subprocess.Popen(argv, env=lab.env) for _ in range(4)]:
        process.wait()
    assert column(lab, "retry_of") == [None, None, 1, 2]


@slow
def test_a_retry_keeps_the_limit_on_running_jobs_but_not_the_notification(lab):
    options = ["--mem", "2G", "--max-running", 1, "--notify", "echo >> notified"]
    lines(lab, *[f"{NEEDS_A_FIX} && {until('gate')}"] * 2, options=options)
    output(lab, "wait", code=1)
    (lab.folder / "fixed").touch()
    output(lab, "retry", "--failed")
    wait_for_state(lab, 3, "running")
    assert column(lab, "waits_for", 4) == ["--max-running 1"]
    (lab.folder / "gate").touch()
    output(lab, "wait")
    assert (lab.folder / "notified").read_text() == "\n"


@slow
def test_again_adds_up(lab):
    lab.colleague()
    lines(lab, *(f"echo {n}" for n in range(1, 5)))
    new = lab.submit("--again", 1, "--again", "3-4")
    assert column(lab, "command", *new) == ["echo 1", "echo 3", "echo 4"]


@slow
def test_the_default_size_is_only_for_new_jobs(lab):
    lab.colleague()
    lab.submit("true", GPUSESSION_MEM="4G")
    lab.submit("--mem", "all", "true", GPUSESSION_MEM="4G")
    lab.submit("--again", "1-2", GPUSESSION_MEM="8G")
    lab.submit("--again", 1, "--mem", "all")
    assert column(lab, "request") == ["4G", "all", "4G", "all", "all"]
    assert "GPUSESSION_MEM='4'" in said(lab, "run", "true", code=125, GPUSESSION_MEM="4")
