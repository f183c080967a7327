"""A low job is paused while others work, and no job is ever left locked."""

import os
import shlex
import signal
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from testbed.lab import alive, eventually, kill
from testbed.standin import MiB

from .conftest import Job, finish
from .test_kills import LAUNCHER, TRACER, helpers

slow = pytest.mark.slow
GPUSESSION = sys.executable, "-m", "gpusession"
WORK = """
is_working = False
def work():
    cuda.context()
    while True:
        if is_working:
            cuda.work(pointer, {load})
        time.sleep(0.02)
threading.Thread(target=work, daemon=True).start()
"""


def neighbour(lab, load=98, arguments="'2GiB', label='urgent'"):
    """It works while its variable `is_working` is true. With no *arguments* it has no lease."""
    process = lab.colleague(arguments, uses=MiB) if arguments else lab.outsider(0, MiB)
    process(WORK.format(load=load))
    return process


def start(lab, door, job, *options):
    if door == "submit":
        lab.submit("--priority", "low", "--mem", "4G", *options, *job.words)
        launcher = None
    elif door == "run":
        run = *GPUSESSION, "run", "--priority", "low", "--mem", "4G", *options
        launcher = lab.process(prefix=(*run, *job.words, "--"))
    else:
        launcher = lab.process()
        launcher(f"""
            from testbed.busy import main
            pool = gpusession.Executor("4GiB", priority="low")
            future = pool.submit(main, *{job.arguments})
        """)
    job.check_runs()
    # Until the launcher has handed the lease over, that has the launcher's PID.
    [job.pid] = eventually(
        lambda: (
            {e["pid"] for e in lab.leases() if e["priority"] == "low"}
            & lab.machine.processes(0).keys()
        )
    )
    return launcher


def pause(lab, job, **options):
    other = neighbour(lab, **options)
    other("is_working = True")
    eventually(lambda: lab.machine.is_locked(job.pid) and any(e["paused"] for e in lab.leases()))
    return other


@pytest.mark.parametrize(
    "door", ["submit", pytest.param("run", marks=slow), pytest.param("task", marks=slow)]
)
def test_it_is_paused_while_a_colleague_works_and_goes_on_afterwards(lab, door):
    start(lab, door, job := Job(lab, "job", 500, "load=98"))
    other = pause(lab, job, load=40)
    steps, [recorded] = job.steps, lab.history()
    assert recorded["state"] == "running"
    assert '"urgent"' in recorded["note"]
    assert 'paused for root "urgent"' in lab.command("status").stdout.replace(
        lab.leases()[0]["user"], "root"
    )
    assert job.steps <= steps + 1  # It may have been locked between a step and the note of it.
    other("is_working = False")
    job.check_runs()
    (lab.folder / "stop").touch()
    eventually(lambda: lab.states() == {1: "done"})
    assert lab.history()[0]["note"] is None


@slow
def test_it_is_paused_for_a_process_without_a_lease_and_does_not_start_beside_one(lab):
    start(lab, "submit", job := Job(lab))
    other = pause(lab, job, arguments=None)
    late = lab.process(prefix=(*GPUSESSION, "run", "--priority", "low", "--mem", "2G", "true"))
    eventually(lambda: "is working here" in late.said)
    other.kill()
    assert late.process.wait(30) == 0


@slow
def test_two_light_jobs_run_together_once_their_loads_are_known(lab):
    start(lab, "submit", job := Job(lab, "job", 500, "load=9"))
    eventually(lambda: lab.leases()[0]["load"])
    other = pause(lab, job, load=20)
    job.check_runs()
    assert other("is_working")
    assert not lab.machine.is_locked(job.pid)
    assert max(lease["load"] for lease in lab.leases()) <= 0.2


@slow
def test_a_paused_job_is_parked_for_a_waiter_and_is_not_idle(lab):
    lab.env["GPUSESSION_IDLE"] = "0.5s"
    start(lab, "submit", job := Job(lab))
    other = pause(lab, job)
    time.sleep(3.5)
    assert [lease["idle_seconds"] for lease in lab.leases()] == [None, None]
    urgent = lab.colleague("'20GiB', timeout=30")
    assert lab.states()[1] == "parked"
    urgent.kill()
    other.kill()
    job.check_runs()
    finish(lab)
    assert "idle" not in lab.command("logs", 1).stdout


@slow
def test_time_in_which_it_is_paused_does_not_count(lab):
    other = neighbour(lab)
    start(lab, "submit", job := Job(lab), "--max-time", 8)
    other("is_working = True")
    eventually(lambda: lab.machine.is_locked(job.pid))
    time.sleep(9)
    (lab.folder / "stop").touch()
    other.kill()
    finish(lab)
    assert lab.history()[0]["ran"] < 8
    assert "of it paused" in " ".join(lab.command("history", 1).stdout.split())


@pytest.mark.parametrize("how", ["cancel", pytest.param("Ctrl-C", marks=slow)])
def test_it_is_unlocked_so_that_its_handler_runs(lab, how):
    launcher = start(lab, "run", job := Job(lab, "job", 500, "saves"))
    pause(lab, job)
    if how == "cancel":
        assert lab.command("cancel", 1).returncode == 0
    else:
        os.killpg(launcher.pid, signal.SIGINT)
    launcher.process.wait(30)
    assert ("saved" if how == "cancel" else "KeyboardInterrupt") in launcher.said
    assert lab.states() == {1: "cancelled"}


@slow
def test_its_handler_runs_when_it_is_cancelled_after_ctrl_z(lab):
    launcher = start(lab, "run", job := Job(lab, "job", 500, "saves"))
    pause(lab, job)
    os.killpg(launcher.pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED)
    assert lab.command("cancel", 1).returncode == 0
    assert "saved" in launcher.said


@slow
def test_the_handler_runs_of_a_job_that_is_cancelled_inside_a_paused_one(lab):
    job = Job(lab, "job", 500, "saves")
    script = shlex.join([*GPUSESSION, "run", "--mem", "2G", *job.words]) + "; sleep 100"
    lab.submit("--priority", "low", "--mem", "8G", "--", "sh", "-c", script)
    job.check_runs()
    [job.pid] = lab.machine.processes(0)
    pause(lab, job)
    assert lab.command("cancel", 2).returncode == 0
    assert "saved" in lab.command("logs", 1).stdout
    assert lab.states() == {1: "running", 2: "cancelled"}


@slow
def test_two_that_cannot_be_parked_run_on_if_a_waiter_needs_the_room_of_both(lab):
    jobs = [Job(lab, name, 500, "managed") for name in "ab"]
    for job in jobs:
        lab.submit("--priority", "low", "--mem", "3G", *job.words)
        job.check_runs()
    neighbour(lab)("is_working = True")
    eventually(lambda: sum(lease["paused"] for lease in lab.leases()) == 2)
    waiter = lab.waiter("'20GiB'", GPUSESSION_STATE=str(lab.folder / "colleague"))
    for id in (1, 2):
        eventually(lambda id=id: "a waiter needs its room" in lab.command("logs", id).stdout)
    (lab.folder / "stop").touch()
    assert waiter.result(30) == 0


@slow
def test_one_that_cannot_be_parked_runs_on_while_a_waiter_needs_its_room(lab):
    start(lab, "submit", job := Job(lab, "job", 500, "managed"))
    pause(lab, job)
    lab.waiter("'20GiB'", GPUSESSION_STATE=str(lab.folder / "colleague"))
    eventually(lambda: "a waiter needs its room" in lab.command("logs", 1).stdout)
    job.check_runs()


@slow
def test_one_on_two_gpus_runs_on_and_its_owner_is_told(build):
    lab = build(2)
    start(lab, "submit", job := Job(lab), "--count", 2)
    neighbour(lab, arguments="'2GiB', devices=0")("is_working = True")
    eventually(lambda: any(e["working"] for e in lab.leases() if e["priority"] == "normal"))
    job.check_runs()
    assert lab.command("logs", 1).stdout.count("Nor will it be paused") == 1


@slow
def test_a_paused_job_that_claims_does_not_keep_the_ledgers_lock(lab):
    run = *GPUSESSION, "run", "--priority", "low", "--mem", "8G", "--"
    job = lab.process(prefix=run)
    job("from gpusession._gpu.machine import Machine; machine = Machine(); cuda.context()")
    pause(lab, SimpleNamespace(pid=job("os.getpid()")))
    job.start("machine.ledger.locked(lambda _: bool(machine.gpus.read(machine.cards[0])), None)")
    assert job.result(30)


STEPS = [(m, c) for c in ("Lock", "Unlock") for m in ("before", "during", "after")]


@slow
@pytest.mark.parametrize("victims", [LAUNCHER, TRACER, LAUNCHER + TRACER], ids=str)
@pytest.mark.parametrize("step", STEPS, ids=" ".join)
def test_a_kill_at_any_step_leaves_no_job_locked(lab, victims, step):
    start(lab, "submit", job := Job(lab))
    lab.machine.stall(*step)
    other = neighbour(lab)
    other("is_working = True")
    eventually(lambda: lab.machine.is_stalled or lab.machine.is_locked(job.pid))
    other("is_working = False")
    eventually(lambda: lab.machine.is_stalled)
    supervisor = psutil.Process(job.pid).parent()
    # The queue's runner is spared. It is what is left to unlock the job if both of these die.
    kill([supervisor] * (victims != TRACER) + helpers(lab, TRACER) * (victims != LAUNCHER))
    lab.machine.go_on()
    job.check_runs()
    eventually(lambda: not any(lease["paused"] for lease in lab.leases()))
    job.check_runs()


@slow
def test_with_every_helper_killed_the_next_command_unlocks_it(lab):
    start(lab, "submit", job := Job(lab))
    pause(lab, job)
    killed = helpers(lab, LAUNCHER + TRACER)
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in killed:
            action(process)
    eventually(lambda: not alive(killed))
    assert lab.machine.is_locked(job.pid)
    lab.command("history")
    job.check_runs()
    assert lab.history()[0]["note"] is None
