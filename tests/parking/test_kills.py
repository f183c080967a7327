"""Whoever is killed, and whenever, the job runs or can be resumed."""

import contextlib
import os
import random
import shlex
import signal
import sys
import time

import psutil
import pytest

from testbed.lab import eventually
from testbed.standin import GiB

from .conftest import Job


def helpers(lab, which):
    """The job's launcher, or its tracers."""
    found = []
    for process in lab.detached():
        with contextlib.suppress(psutil.Error):
            words = " ".join(process.cmdline())
            found += [process] * any(f"gpusession.{name} import" in words for name in which)
    return found


def check_resumed(lab, id, job):
    assert lab.command("resume", id).returncode == 0
    job.check_runs()
    eventually(lambda: lab.states()[id] == "running")
    assert [lease["memory"] for lease in lab.leases()] == [20 * GiB]


LAUNCHER, TRACER = ["_queue.runner"], ["_parking.tracer_main"]


@pytest.mark.parametrize("victims", [LAUNCHER, TRACER, LAUNCHER + TRACER], ids=str)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 12))]
)
def test_a_kill_at_any_step(build, victims, seed):
    lab = build(parking=0.15, yama=True)
    [id] = lab.submit("--mem", "20G", *(job := Job(lab)).words)
    job.check_runs()
    commands = lab.process(prelude="import os, time\nfrom gpusession._cli import main\n")
    # Without the gate, the tracer could come and go between two of our looks.
    commands.start(f"""
        main(['park', '{id}'])
        while not os.path.exists({str(gate := lab.folder / "gate")!r}):
            time.sleep(0.01)
        main(['resume', '{id}'])
    """)
    eventually(lambda: helpers(lab, TRACER))
    gate.touch()
    time.sleep(random.Random(seed).uniform(0, 0.6) if seed else 0.15)
    for process in helpers(lab, victims):
        with contextlib.suppress(psutil.Error):
            process.kill()
    commands.kill()
    time.sleep(0.5)
    if not lab.leases()[0]["memory"]:
        assert lab.machine.used(0) == 0
    check_resumed(lab, id, job)


@pytest.mark.slow
def test_a_kill_of_both_between_the_lock_and_the_checkpoint(lab):
    [id] = lab.submit("--mem", "20G", *(job := Job(lab)).words)
    job.check_runs()
    lab.process(prelude="from gpusession._cli import main\n").start(f"main(['park', '{id}'])")
    [tracer] = eventually(lambda: helpers(lab, TRACER))
    tracer.suspend()
    time.sleep(0.5)  # The launcher gives its first order.
    (launcher := tracer.parent()).suspend()
    tracer.resume()
    time.sleep(1)
    for process in (tracer, launcher):
        process.kill()
    check_resumed(lab, id, job)


def test_a_parked_run_outlives_its_launcher_and_a_sigcont(lab):
    job = Job(lab)
    run = sys.executable, "-m", "gpusession", "run", "--mem", "20G", "--priority", "low"
    launcher = lab.process(prefix=(*run, *job.words, "--"))
    job.check_runs()
    urgent, steps = lab.colleague(), job.steps
    launcher.kill()
    os.killpg(launcher.pid, signal.SIGCONT)
    urgent.kill()
    time.sleep(0.5)
    assert (job.steps, lab.history()[0]["state"]) == (steps, "parked")
    check_resumed(lab, 1, job)


@pytest.mark.slow
def test_run_under_a_shell_gets_no_hang_up_when_its_tracer_and_then_itself_are_killed(lab):
    words = [sys.executable, "-m", "gpusession", "run", "--mem", "20G", *(job := Job(lab)).words]
    shell = lab.process()
    pid = shell(f"import subprocess; subprocess.Popen({words}, preexec_fn=os.setpgrp).pid")
    job.check_runs()
    lab.command("park", 1)
    helpers(lab, TRACER)[0].kill()
    time.sleep(3)
    os.kill(pid, signal.SIGKILL)
    time.sleep(0.5)
    check_resumed(lab, 1, job)
    lab.command("cancel", 1)


def test_what_it_uses_beyond_its_budget_is_kept_for_its_restore(lab):
    [id] = lab.submit("--mem", "1G", *(job := Job(lab, "job", 2000)).words)
    job.check_runs()
    lab.command("park", id)
    holder, waiter = lab.colleague(), lab.waiter("'22GiB'")
    lab.command("resume", id)
    (tracer := helpers(lab, TRACER)[0]).suspend()  # As if the restore took long.
    holder.kill()
    assert not waiter.done(2)
    tracer.resume()
    job.check_runs()
    eventually(lambda: [lease["memory"] for lease in lab.leases()] == [GiB])


@pytest.mark.slow
def test_a_signal_to_a_helper_does_not_end_a_parked_job(lab):
    line = f"sleep 600 & {shlex.join((job := Job(lab)).words)}; true"
    [id] = lab.submit("--mem", "20G", "sh", "-c", line)
    job.check_runs()
    lab.command("park", id)
    lab.detached("sleep")[0].terminate()
    time.sleep(1)
    check_resumed(lab, id, job)


def test_an_orphan_can_be_cancelled(lab):
    [id] = lab.submit(*(job := Job(lab, "job", 100, "handler")).words)
    job.check_runs()
    lab.command("park", id)
    for process in helpers(lab, LAUNCHER + TRACER):
        process.kill()
    assert (lab.command("cancel", id).returncode, lab.states()[id]) == (0, "cancelled")
    eventually(lambda: not lab.detached() and not lab.leases())
