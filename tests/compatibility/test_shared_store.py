"""A store that release 46dd17f has written is opened whole, and that release can still use it."""

import contextlib
import csv
import functools
import json
import os
import shlex
import subprocess

import pytest

from testbed.lab import eventually
from testbed.standin import GiB

from .releases import SECOND, TODAY, both_ways
from .watching import GPUSESSION, NEEDS, counted, starts, wait_for_states

slow = pytest.mark.slow
#: A label and an argument that the store has to encode.
LABEL, BYTES = 'naïve "sweep"', os.fsdecode(b"caf\xe9")
INSIDE_A_PROGRAM = """
with gpusession.Executor("2GiB", max_workers=1, max_time=2) as pool:
    pool.submit(abs, -1), pool.submit(int, "x"), pool.submit(time.sleep, 60)
with acquire("2GiB"):
    time.sleep(1.5)  # A session is recorded once it has lasted for a second.
"""


@pytest.fixture
def lab(build):
    return build(1, parking=0.0)


@pytest.fixture
def released(lab, view):
    return view(SECOND, lab)


@pytest.fixture
def today(lab, view):
    return view(TODAY, lab)


def output(lab, *words, code=0):
    done = lab.command(*words)
    assert done.returncode == code, done.stderr
    return done.stdout


def write_ended_jobs(lab):
    """Jobs of each kind, and submitted jobs in each of the states in which one can end."""
    program = lab.process().start(INSIDE_A_PROGRAM)
    program.result()
    program.kill()
    output(lab, "run", "--mem", "2G", "--label", LABEL, "true", BYTES)
    output(lab, "run", "--mem", "2G", *NEEDS, 3, code=1)

    lines = "echo out; echo err >&2", "echo going; exit 3", "kill -9 $$", f"{shlex.join(NEEDS)} 3"
    _, failed, *_ = lab.submit("--mem", "2G", "--file", "-", stdin="\n".join(lines))
    lab.submit("--after", failed, "true")
    lab.submit("--mem", "2G", "--max-time", "0.1", "sleep", 60)
    output(lab, "wait", code=1)
    cancelled, lost = lab.submit("--mem", "2G", "--file", "-", stdin="sleep 60\n" * 2)
    wait_for_states(lab, {cancelled: "running", lost: "running"})
    output(lab, "park", cancelled)
    output(lab, "cancel", cancelled)
    lab.kill_the_queue()

    assert {(job["kind"], job["state"]) for job in lab.history()} == {
        *(("submit", state) for state in ("done", "failed", "timeout", "cancelled", "lost")),
        *(("task", state) for state in ("done", "failed", "timeout")),
        *(("run", state) for state in ("done", "failed")),
        ("session", "done"),
    }


def write_queued_jobs(lab):
    """Gives their ids by name, and the holder that keeps them out. The queue has no runner."""
    output(lab, "run", "--mem", "2G", "--label", "growing", *NEEDS, 0.5)
    holder = lab.colleague("'22GiB'")  # It leaves room for a first attempt, but not for a second.
    line = f"{counted(lab, 'retry')}; {shlex.join(NEEDS)} 2"
    [retry] = lab.submit("--mem", "auto", "--label", "growing", "--file", "-", stdin=line)
    eventually(lambda: [(j["state"], j["attempts"]) for j in lab.history()][-1] == ("queued", 1))

    ids = {"retry": retry}
    for name, options in {
        "plain": ["--timeout", "1h", "--max-time", "1h", "--model", "RTX", "--devices", 0],
        "after": ["--after", retry, "--mem", "1G"],
        "low": ["--priority", "low", "--mem", "50%", "--max-running", 1],
        "next": ["--next", "--strict"],
    }.items():
        # Its name comes from the environment of its `submit`.
        [ids[name]] = lab.submit(*options, "sh", "-c", counted(lab, "$NAME"), NAME=name)
    lab.kill_the_queue()
    return ids, holder


def reading(run, ids):
    """What `history` and `logs` print. *run* gives the output of a command."""
    return {
        "jobs": json.loads(run("history", "--json"))["jobs"],
        "failed": [job["id"] for job in json.loads(run("history", "--failed", "--json"))["jobs"]],
        "rows": list(csv.reader(run("history", "--csv").splitlines())),
        "logs": {id: run("logs", id) for id in ids},
    }


def check_same(found, released):
    """Later code may add keys, and append columns."""
    keys, width = released["jobs"][0].keys(), len(released["rows"][0])
    assert [{key: job[key] for key in keys} for job in found["jobs"]] == released["jobs"]
    assert [row[:width] for row in found["rows"]] == released["rows"]
    assert (found["failed"], found["logs"]) == (released["failed"], released["logs"])


@contextlib.contextmanager
def read_only(lab):
    """Gives a function that runs a command, for which nothing in the store can be written."""
    modes = {path: path.stat().st_mode for path in [lab.state, *lab.state.rglob("*")]}
    # Root may write whatever a file's mode is, unless it gives that power up.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []

    def run(*words):
        done = subprocess.run(
            [*prefix, *GPUSESSION, *map(str, words)], env=lab.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    try:
        assert subprocess.run([*prefix, "test", "-w", lab.state / "jobs.db"]).returncode == 1
        yield run
    finally:
        for path, mode in modes.items():
            path.chmod(mode)


@slow
def test_a_whole_store_is_read_its_queue_runs_and_the_release_can_still_read_it(released, today):
    write_ended_jobs(released)
    queued, holder = write_queued_jobs(released)
    submitted = [job["id"] for job in released.history() if job["kind"] == "submit"]
    logged = [*submitted[:2], queued["retry"]]
    written = reading(functools.partial(output, released), logged)
    assert "out\nerr\n" in written["logs"][logged[0]]

    with read_only(today) as run:  # First, so that today's code has had no chance to change it.
        check_same(reading(run, logged), written)
    check_same(reading(functools.partial(output, today), logged), written)
    assert LABEL in output(today, "history")

    holder.kill()
    output(today, "wait", *queued.values())
    assert sorted(starts(today)) == sorted([*queued, "retry"])
    assert "retry" not in starts(today)[starts(today).index("after") :]
    jobs = {job["id"]: job for job in today.history()}
    assert jobs[queued["retry"]]["attempts"] == 2
    assert jobs[queued["retry"]]["memory"] < 8 * GiB
    assert written["logs"][queued["retry"]] in output(today, "logs", queued["retry"])

    afterwards = reading(functools.partial(output, released), logged)
    check_same(reading(functools.partial(output, today), logged), afterwards)
    ended = [job for job in written["jobs"] if job["ended"]]
    assert afterwards["jobs"][: len(ended)] == ended


@slow
def test_the_release_reads_every_kind_of_job_that_todays_code_has_recorded(released, today):
    write_ended_jobs(today)
    logged = [job["id"] for job in today.history() if job["kind"] == "submit"][:2]
    seen = reading(functools.partial(output, released), logged)
    check_same(reading(functools.partial(output, today), logged), seen)
    assert LABEL in output(released, "history")


@slow
def test_the_releases_runner_runs_the_jobs_that_todays_code_has_queued(released, today):
    output(released, "run", "true")  # The store is the release's.
    queued, holder = write_queued_jobs(today)
    holder.kill()
    output(released, "wait")
    assert sorted(starts(today)) == sorted([*queued, "retry"])
    assert {job["state"] for job in today.history()} == {"done"}


@pytest.mark.slow
def test_each_submits_repeats_waits_for_and_cancels_in_one_store(released, today):
    lines = f"{counted(released, 'old')} | cat\nsleep 60\nsleep 60"
    old, running, waiting = released.submit("--label", LABEL, "--file", "-", stdin=lines)
    wait_for_states(released, {old: "done", running: "running"})
    output(today, "cancel", waiting, running)
    [old_again] = today.submit("--again", old)
    output(today, "wait", old_again)

    lines = f"{counted(today, 'new')} | cat\nsleep 60\nsleep 60"
    new, running, waiting = today.submit("--after", old, "--file", "-", stdin=lines)
    wait_for_states(today, {new: "done", running: "running"})
    output(released, "cancel", "--all")
    [new_again] = released.submit("--again", new, "--after", old_again)
    output(released, "wait")

    assert starts(today) == ["old", "old", "new", "new"]
    for side in (released, today):
        jobs = {job["id"]: job for job in side.history()}
        assert [job["state"] for job in jobs.values()] == ["done", *["cancelled"] * 2, "done"] * 2
        assert jobs[old_again]["label"] == LABEL
        assert jobs[new_again]["command"] == jobs[new]["command"]


def by_run(lab, need):
    output(lab, "run", "--mem", "auto", *NEEDS, need)


def by_a_line_with_a_pipe(lab, need):
    line = f"{shlex.join(NEEDS)} {need} 2>&1 | tee train.log"
    output(lab, "wait", *lab.submit("--mem", "auto", "--file", "-", stdin=line))


def by_executor(lab, need):
    program = "import gpusession, testbed.capped\nwith gpusession.Executor('auto') as pool:\n"
    program += f"    pool.submit(testbed.capped.need, {need}).result()"
    assert lab.run("-c", program).returncode == 0


def by_acquire(lab, need):
    (script := lab.folder / "train.py").write_text(
        "import gpusession, sys, testbed.capped\n"
        "with gpusession.acquire('auto') as dev:\n"
        "    testbed.capped.need(float(sys.argv[1]), seconds=1.5)\n"
    )
    assert lab.run(script, need).returncode == 0


@slow
@both_ways
@pytest.mark.parametrize("door", [by_run, by_a_line_with_a_pipe, by_executor, by_acquire])
def test_one_uses_the_sizes_that_the_other_has_learned(lab, view, one, other, door):
    teacher, learner = view(one, lab), view(other, lab)
    door(teacher, 8)
    door(teacher, 1)
    door(learner, 2)
    door(learner, 1)
    *_, unseen, seen = learner.history()
    # With new arguments it gets what the job has needed at most, and otherwise what these did.
    assert 8 * GiB < unseen["memory"] < 16 * GiB
    assert GiB < seen["memory"] < 4 * GiB


@slow
def test_the_releases_runner_leaves_a_size_with_a_plus_to_todays(lab, released, today):
    holder = lab.colleague()
    [newer] = today.submit("--mem", "2G+", "true")
    lab.kill_the_queue()
    holder.kill()
    [older] = released.submit("true")
    wait_for_states(lab, {newer: "queued", older: "done"})
    output(today, "wait")
