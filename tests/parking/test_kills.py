"""Whoever is killed, and whenever, the job runs or can be resumed."""

import contextlib
import os
import re
import shlex
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from testbed.lab import eventually, has_ended, kill
from testbed.standin import GiB

from .conftest import Job, command_line, start_low


def helpers(lab, which):
    """The job's launcher, or its tracers."""
    found = []
    for process in lab.detached():
        with contextlib.suppress(psutil.Error):
            words = " ".join(process.cmdline())
            if any(f"gpusession.{name} import" in words for name in which):
                found.append(process)
    return found


def tracer_of(pid):
    return int(re.search(r"TracerPid:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def check_resumed(lab, id, job):
    assert lab.command("resume", id).returncode == 0
    job.check_runs()
    eventually(lambda: lab.states()[id] == "running")
    assert [lease["memory"] for lease in lab.leases()] == [20 * GiB]


LAUNCHER, TRACER = ["_queue.runner"], ["_parking.tracer_main"]


STEPS = [
    (moment, command)
    for command in ("Lock", "Checkpoint", "Restore", "Unlock")
    for moment in ("before", "during", "after")
]


def quick_only(step):
    marks = () if step == ("during", "Checkpoint") else pytest.mark.slow
    return pytest.param(step, marks=marks, id=" ".join(step))


@pytest.mark.parametrize("victims", [LAUNCHER, TRACER, LAUNCHER + TRACER], ids=str)
@pytest.mark.parametrize("step", list(map(quick_only, STEPS)))
def test_a_kill_at_any_step(build, victims, step):
    lab = build(yama=True)
    [id] = lab.submit("--mem", "20G", *(job := Job(lab)).words)
    job.check_runs()
    lab.machine.stall(*step)
    commands = command_line(lab)
    commands.start(f"main(['park', '{id}']); main(['resume', '{id}'])")
    eventually(lambda: lab.machine.is_stalled)
    commands.kill()
    kill(helpers(lab, victims))
    lab.machine.go_on()
    if not lab.leases()[0]["memory"]:
        assert lab.machine.used(0) == 0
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
    assert job.steps == steps
    assert lab.history()[0]["state"] == "parked"
    check_resumed(lab, 1, job)


@pytest.mark.slow
def test_run_under_a_shell_gets_no_hang_up_when_its_tracer_and_then_itself_are_killed(lab):
    run = sys.executable, "-m", "gpusession", "run", "--mem", "20G", "--priority", "low"
    words = [*run, *(job := Job(lab)).words]
    shell = lab.process()
    pid = shell(f"import subprocess; subprocess.Popen({words}, preexec_fn=os.setpgrp).pid")
    job.check_runs()
    [command] = lab.machine.processes(0)
    urgent = lab.colleague()
    [first] = helpers(lab, TRACER)
    first.kill()
    eventually(lambda: tracer_of(command) not in (0, first.pid))
    # The job counts as stopped until the new tracer has taken over. Then `run` rejoins the line.
    eventually(lambda: lab.status()["queue"])
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: has_ended(psutil.Process(pid)))
    urgent.kill()
    check_resumed(lab, 1, job)
    lab.command("cancel", 1)


@pytest.mark.slow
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
    assert lab.command("cancel", id).returncode == 0
    assert lab.states()[id] == "cancelled"
    eventually(lambda: not lab.detached() and not lab.leases())


def test_every_command_names_an_orphan_and_how_to_bring_it_back(lab):
    id = start_low(lab, job := Job(lab))
    urgent = lab.colleague()
    for process in helpers(lab, LAUNCHER):
        process.kill()
    urgent.kill()
    advice = f"its launcher has died. `gpusession resume {id}` brings it back."
    waiting = lab.process(prefix=("sh", "-c", f"exec {sys.executable} -m gpusession wait"))
    eventually(lambda: advice in lab.command("history").stderr)
    assert advice in " ".join(lab.command("status").stdout.split())
    eventually(lambda: advice in waiting.said)
    check_resumed(lab, id, job)
    assert advice not in lab.command("history").stderr
