"""What `history`, `status` and `wait` show of a sweep."""

import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

from gpusession._executor.naming import short_arguments
from testbed.lab import eventually

from .shortcuts import column, counted, lines, output, until, wait_for_state, wait_in_line

slow = pytest.mark.slow
TRAIN = """
import os, sys
from testbed.capped import need
seed = int(sys.argv[sys.argv.index("--seed") + 1])
if seed == 2:
    raise FloatingPointError("loss is NaN")
if seed == 3:
    print("no such split")
    os._exit(4)
need(10 if seed == 4 else 0.1, 0)
"""


def on_a_terminal(lab, *words, gate_at=None):
    """Returns what the command writes to a terminal of 80 columns.

    The file `gate` is made once it has written the text *gate_at*.
    """
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
    env = {name: value for name, value in lab.env.items() if name != "COLUMNS"}
    argv = [sys.executable, "-m", "gpusession", *map(str, words)]
    with subprocess.Popen(argv, env=env | {"TERM": "xterm"}, stdout=theirs, stderr=theirs):
        os.close(theirs)
        written = b""
        with suppress(OSError):  # That is how Linux tells that the other end is closed.
            while more := os.read(ours, 4096):
                written += more
                if gate_at and gate_at.encode() in written:
                    (lab.folder / "gate").touch()
    os.close(ours)
    return written.decode()


@slow
def test_one_screen_tells_the_jobs_and_their_errors_apart(lab):
    (lab.folder / "train.py").write_text(TRAIN)
    command = sys.executable, "-u", "train.py", "--seed", "{seed}", "--config", "a/long/path.yaml"
    lab.submit("--mem", "4G", "--grid", "seed=1..4", *command)
    output(lab, "wait", code=1)

    screen = on_a_terminal(lab, "history").splitlines()
    assert max(map(len, screen)) <= 80
    assert screen[1].endswith("... --seed 1 ...")
    assert screen[3].strip() == "FloatingPointError: loss is NaN"
    assert screen[5].strip() == "no such split"
    assert "CUDA out of memory" in screen[7]
    assert screen[-1].startswith("4 jobs: 1 done, 3 failed.")
    assert "--seed 1 --config a/long/path.yaml" in output(lab, "history")

    in_full = " ".join(output(lab, "history", 4).split())
    assert "of 4.0 GiB; it exited with code 1" in in_full
    assert "| Traceback" in in_full
    assert "it ran out of memory; ask for --mem 6G" in in_full
    assert "ask for a larger --mem" in in_full
    assert "gpusession retry 4 --mem SIZE" in in_full


@slow
def test_each_attempt_of_a_job_is_shown(lab):
    needs = f"{sys.executable} -m testbed.capped"
    lines(lab, f"{needs} 1", f"{needs} 6", options=["--mem", "auto", "--max-running", 1])
    output(lab, "wait")
    in_full = " ".join(output(lab, "history", 2).split())
    assert "it ran out of memory Attempt 2" in in_full


@slow
def test_wait_shows_progress_only_on_a_terminal(lab):
    lines(lab, "true", until("gate"), "true", options=["--max-time", 60])
    progress = "1 queued, 1 running, 1 done"
    shown = on_a_terminal(lab, "wait", gate_at=progress)
    assert progress in shown
    assert shown.endswith("gpusession: 3 done.\r\n")
    assert lab.command("wait", 1).stderr == ""


def test_status_shows_the_ids_of_your_own_jobs(lab):
    lab.colleague("'2GiB'")
    lines(lab, until("gate"), "true", options=["--mem", "20G", "--label", "lr"])
    wait_for_state(lab, 1, "running")
    wait_in_line(lab, 2)
    eventually(lambda: [lease["job"] for lease in lab.leases()] == [None, 1])
    page = output(lab, "status")
    assert "[1] lr" in page
    assert "[2] lr" in page
    theirs = output(lab, "status", "--json", GPUSESSION_STATE=str(lab.folder / "colleague"))
    assert json.loads(theirs)["queue"][0]["job"] is None


@slow
def test_each_queued_job_says_what_it_waits_for(lab):
    lab.colleague()
    counted(lab, 3, "--mem", "8G")
    counted(lab, 1, "--after", 2, "--next")
    counted(lab, 1, "--mem", "4G")
    output(lab, "edit", 2, "--hold")
    assert [(job["id"], job["waits_for"]) for job in lab.history("--queued")] == [
        (1, "room"),
        (5, "room"),
        (3, "job 1 to start"),
        (2, "--release"),
        (4, "job 2 to succeed"),
    ]
    assert output(lab, "history", "--queued").endswith("5 jobs queued, 1 of them held.\n")


def test_an_empty_history_says_so(lab):
    assert output(lab, "history").startswith("Your history is empty.")


def test_commands_and_tasks_see_their_own_ids(lab):
    assert output(lab, "run", "printenv", "GPUSESSION_JOB_ID", GPUSESSION_JOB_ID="77") == "1\n"
    code = "with gpusession.Executor() as pool: f = pool.submit(eval, {!r})\nf.result()"
    assert lab.process()(code.format("__import__('os').environ['GPUSESSION_JOB_ID']")) == "2"


@slow
def test_tasks_are_told_apart_by_their_arguments(lab):
    lab.process()("with gpusession.Executor() as pool: pool.submit(round, 0.25, ndigits=1)")
    assert "round(0.25, ndigits=1)" in output(lab, "history")
    assert column(lab, "command") == ["round"]


def test_only_short_and_plain_arguments_are_kept():
    class Model:
        def __repr__(self):
            raise AssertionError("it was looked into")

    shown = short_arguments(print, (Model(), "x" * 100, 10**5000, [1, Model()]), {"c": {"lr": 0.1}})
    assert shown == "..., ..., ..., [1, ...], c={'lr': 0.1}"
