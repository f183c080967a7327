"""What ``history`` tells of every kind of job, and the store behind it."""

import contextlib
import csv
import io
import os
import signal
import sqlite3
import subprocess
import sys
import time

import pytest

from gpusession import TaskTimeoutError
from testbed.lab import eventually
from testbed.standin import GiB, MiB

OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB. 7.00 GiB allowed"
USE = """
from testbed.capped import wait_until_measured; from testbed.standin.cuda import *; import time
context(); alloc(2**30); wait_until_measured(); time.sleep(0.4)
"""
PEAK = GiB + 500 * MiB


@pytest.fixture
def lab(build):
    return build(1)


def fields(jobs, names):
    return [tuple(job[name] for name in names.split()) for job in jobs]


def execute(lab, statement):
    with contextlib.closing(sqlite3.connect(lab.state / "jobs.db")) as db, db:
        return db.execute(statement).fetchall()


@pytest.mark.parametrize("door", ["run", "submit"])
def test_commands(lab, door):
    for ending in ("", f"raise RuntimeError({OUT_OF_MEMORY!r})", "import os; os.abort()"):
        lab.command(door, "--mem", "8G", "--", sys.executable, "-c", USE + ending)
    lab.command("wait")
    assert fields(lab.history(), "state exit signal cause gpus memory peak attempts") == [
        ("done", 0, None, None, [0], 8 * GiB, PEAK, 1),
        ("failed", 1, None, "own_out_of_memory", [0], 8 * GiB, PEAK, 1),
        ("failed", None, signal.SIGABRT, None, [0], 8 * GiB, PEAK, 1),
    ]
    assert [job["id"] for job in lab.history("--failed")] == [2, 3]
    screen = lab.command("history").stdout
    for words in ("1.5/8.0G", "Likely cause: own_out_of_memory", "killed by SIGABRT"):
        assert words in screen


@pytest.mark.slow
def test_run_with_a_limit_a_timeout_and_a_cancel(lab):
    assert lab.command("run", "--max-time", "0.3s", "sleep", "600").returncode == 124
    job = lab.process(prefix=(sys.executable, "-m", "gpusession", "run", "--"))
    eventually(lambda: len(lab.history()) == 2)
    assert lab.command("run", "--timeout", "0", "true").returncode == 125
    assert lab.command("cancel", 2).returncode == 0
    assert job.process.wait() == -signal.SIGTERM
    assert [job["state"] for job in lab.history()] == ["timeout", "cancelled", "cancelled"]
    assert "no log" in lab.command("logs", 1).stderr


def test_tasks(lab):
    job = lab.process()
    job(f"""
        def task(code):
            cuda.context(); cuda.alloc(GiB); exec(code)
        codes = "", "raise RuntimeError({OUT_OF_MEMORY!r})"
        codes += ("import os, time; time.sleep(2); os.abort()",)
        with gpusession.Executor("8GiB", max_time="4s") as pool:
            futures = [pool.submit(task, code) for code in (*codes, "import time; time.sleep(600)")]
    """)
    with pytest.raises(TaskTimeoutError, match="limit of 4s"):
        job("futures[-1].result()")
    assert fields(lab.history(), "label state signal cause peak") == [
        ("task", "done", None, None, PEAK),
        ("task", "failed", None, "own_out_of_memory", PEAK),
        ("task", "failed", signal.SIGABRT, None, PEAK),
        ("task", "timeout", signal.SIGTERM, None, PEAK),
    ]


def test_status_counts_the_tasks_of_a_low_sweep_and_others_go_first(lab):
    holder, job = lab.holder(), lab.process()
    job("pool = gpusession.Executor(priority='low'); [pool.submit(int) for _ in range(30)]; None")
    eventually(lambda: lab.status()["queued_tasks"] == 30 and len(lab.status()["queue"]) == 4)
    assert "30 Executor tasks still to start" in lab.command("status").stdout
    later = lab.waiter()
    holder.kill()
    later.result()
    assert [waiter["priority"] for waiter in lab.status()["queue"]] == ["low"] * 4
    job.kill()
    assert lab.status()["queued_tasks"] == 0


def test_sessions(lab):
    start = "import gpusession\n"
    for code in (
        "with gpusession.acquire('8G', label='block'): pass",
        f"gpusession.acquire('8G', label='exit')\n{USE}",
        f"gpusession.acquire('8G', label='error')\nraise RuntimeError({OUT_OF_MEMORY!r})",
        "with gpusession.acquire('8G', label='code'): raise SystemExit(3)",
        "import multiprocessing as m\nf = lambda: gpusession.acquire('8G', label='worker')\n"
        "m.get_context('fork').Process(target=f).start()",
    ):
        lab.run("-c", start + code)
    killed = lab.holder("label='killed'")
    eventually(lambda: lab.history()[-1]["state"] == "running")
    killed.kill()
    assert fields(lab.history(), "label state cause") == [
        ("block", "done", None),
        ("exit", "done", None),
        ("error", "failed", "own_out_of_memory"),
        ("code", "failed", None),
        ("worker", "done", None),
        ("killed", "lost", None),
    ]
    assert lab.history()[1]["peak"] == PEAK


def test_a_grant_does_not_open_the_store_and_a_quick_loop_loses_nothing(lab):
    loop = "for _ in range(99): gpusession.acquire().release()"
    code = "import gpusession, sys; dev = gpusession.acquire(); print('sqlite3' in sys.modules)\n"
    assert lab.run("-c", f"{code}dev.release()\n{loop}").stdout == "False\n"
    assert len(lab.history()) == 100


def test_labels_and_commands_stay_text(lab):
    nasty = "=cmd|' /C calc'!A0\x1b[2J\n\"; DROP TABLE jobs; --;@SUM(1)"
    lab.command("run", f"--label={nasty}", "--", "true", nasty, "\udcff")
    [job] = lab.history()
    assert (job["label"], nasty.replace("'", "'\"'\"'") in job["command"]) == (nasty, True)
    for form, lines in (([], 3), (["--csv"], 2)):  # The table ends with a line of totals.
        shown = lab.command("history", *form).stdout
        assert "\x1b" not in shown
        assert len(shown.splitlines()) == lines
    [row] = csv.DictReader(io.StringIO(shown))
    assert row["label"] == "'=cmd|' /C calc'!A0?[2J?\"; DROP TABLE jobs;' --;'@SUM(1)"


def test_since_and_pruning(lab):
    lab.command("wait", *lab.submit("--file", "-", stdin="true\ntrue\ntrue"))
    for id, days in ((1, 91), (2, 1)):
        execute(lab, f"UPDATE jobs SET ended = {time.time() - days * 86400} WHERE id = {id}")
    assert [job["id"] for job in lab.history("--since", "12h")] == [3]
    lab.command("run", "true")
    assert [job["id"] for job in lab.history()] == [2, 3, 4]
    assert sorted(log.name for log in (lab.state / "logs").iterdir()) == ["2.log", "3.log"]
    execute(lab, "UPDATE jobs SET ended = 1")
    lab.command("run", "true")
    assert execute(lab, "SELECT * FROM batches") == []  # With its environment.


def test_pruning_takes_the_tokens_that_nothing_needs(lab):
    holder = lab.holder()
    eventually(lab.history)
    holder.kill()  # Until its loss is noticed, its token tells when it was last alive.
    [needed] = (live := lab.state / "live").iterdir()
    for path in (needed, *(live / f"{number}.job" for number in range(101))):
        path.touch()
        os.utime(path, (0, 0))
    (fresh := live / "fresh.job").touch()
    lab.process()("acquire().release()")
    assert set(live.iterdir()) == {needed, fresh}


@pytest.mark.parametrize("damage", ["garbage", "cut short", "newer"])
@pytest.mark.slow
def test_a_store_that_cannot_be_used_fails_no_job_and_is_left_as_it_is(lab, damage):
    lab.command("wait", *lab.submit("echo", "first"))
    path = lab.state / "jobs.db"
    if damage == "newer":
        execute(lab, "PRAGMA user_version = 2")
    else:
        path.write_bytes(
            b"not a database" * 999 if damage == "garbage" else path.read_bytes()[:5000]
        )
    before = path.read_bytes()
    for command in (["submit", "true"], ["history"], ["wait"], ["logs", 1], ["cancel", "--all"]):
        done = lab.command(*command)
        assert (done.returncode, str(path) in done.stderr, done.stderr.count("\n")) == (2, True, 1)
    sessions = "import gpusession\nfor _ in range(3): gpusession.acquire().release()"
    for done in (lab.command("run", "true"), lab.run("-c", sessions)):
        assert (done.returncode, done.stderr.count("missing from")) == (0, 1)
    assert (lab.status()["queued_jobs"], path.read_bytes()) == (None, before)
    path.rename(lab.folder / "aside")
    assert lab.submit("true") == [2]  # The log of job 1 is still there.


def test_a_later_release_can_share_the_store(lab):
    holder = lab.colleague()
    lab.submit("true"), lab.submit("--mem", "1G", "true")
    lab.kill_the_queue()
    execute(lab, "ALTER TABLE jobs ADD COLUMN colour TEXT")
    execute(lab, """UPDATE batches SET options = '{"unknown": 1}' WHERE id = 1""")
    holder.kill()
    assert lab.command("wait", 2).returncode == 0
    assert lab.states()[1] == "queued"


def test_the_default_folder_is_one_for_each_host(lab):
    lab.command("run", "true", GPUSESSION_STATE="", XDG_STATE_HOME=str(lab.folder / "xdg"))
    [database] = (lab.folder / "xdg/gpusession").glob("*/jobs.db")
    assert database.parent.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("redirection", "why"), [(">/dev/full", "No space left"), (">&-", "Bad file descriptor")]
)
@pytest.mark.parametrize("command", ["history", "status", "status --json"])
def test_output_that_cannot_be_written_gets_one_line(lab, command, redirection, why):
    line = f"{sys.executable} -m gpusession {command} {redirection}"
    done = subprocess.run(line, shell=True, env=lab.env, capture_output=True, text=True)
    assert done.returncode == 2
    [said] = done.stderr.splitlines()
    assert said.startswith(f"gpusession: the output could not be written: {why}")


@pytest.mark.slow
def test_without_sqlite_jobs_run_and_every_command_names_the_cause(lab):
    (lab.folder / "sitecustomize.py").write_text("import sys; sys.modules['_sqlite3'] = None")
    lab.env["PYTHONPATH"] = f"{lab.folder}:{lab.env['PYTHONPATH']}"
    ran = lab.command("run", "echo", "hello")
    assert ran.stdout == "hello\n"
    assert ran.returncode == 0
    assert lab.process()("gpusession.Executor().submit(abs, -3).result()") == 3
    assert "has no SQLite" in lab.command("doctor").stdout
    for command in (["history"], ["submit", "true"]):
        [said] = lab.command(*command).stderr.splitlines()
        assert "This Python has no SQLite" in said


@pytest.mark.parametrize(
    ("ending", "state", "exit"),
    [
        ("sys.exit(main(3))", "failed", 3),
        ("sys.exit(main(None))", "done", 0),
        ("raise SystemExit(main(4))", "failed", 4),
    ],
)
def test_the_code_of_a_script_whose_main_makes_the_session(lab, ending, state, exit):
    script = "import sys, gpusession\ndef main(code):\n    gpusession.acquire()\n    return code\n"
    assert lab.run("-c", script + ending).returncode == exit
    assert fields(lab.history(), "state exit attempts") == [(state, exit, 1)]


def test_a_store_that_is_just_being_created_reads_as_an_empty_one(lab):
    lab.state.mkdir(0o700)
    with contextlib.closing(sqlite3.connect(lab.state / "jobs.db", isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        assert lab.history() == []
