"""Jobs of low priority give way, and `park` and `resume`."""

import fcntl
import os
import shlex
import signal
import sys
import time

import pytest

from testbed.lab import eventually, needs_root
from testbed.standin import GiB, Gpu, MiB

from .conftest import Job, command_line, finish, start_low

RUN = sys.executable, "-m", "gpusession", "run"


@pytest.mark.slow
def test_a_burst_of_normal_jobs_costs_a_low_one_a_single_park(build):
    lab = build(parking=0.3, yama=True)
    id = start_low(lab, job := Job(lab))
    [unstarted] = lab.submit("--priority", "low", "--mem", "20G", "true")
    eventually(lambda: lab.leases()[0]["can_park"])

    urgent = lab.colleague("label='urgent'")
    assert "will be parked for it" in urgent.said
    assert lab.machine.used(0) == 0
    steps, [_, parked] = job.steps, lab.leases()
    assert (parked["memory"], parked["parked_memory"]) == (0, 20 * GiB)
    assert "needs 20.0 GiB to come back" in lab.command("status").stdout
    assert f'"urgent" (pid {urgent.pid})' in lab.history()[0]["note"]
    urgent.kill()
    for _ in range(3):
        assert lab.command("run", "true").returncode == 0
    assert (job.steps, lab.states()[id]) == (steps, "parked")

    job.check_runs()
    assert (lab.machine.used(0), lab.states()[unstarted]) == (1000 * MiB, "queued")
    finish(lab)
    assert (lab.machine.parks, lab.history()[0]["parks"]) == (1, 1)


@pytest.mark.slow
def test_only_the_fewest_are_parked_and_only_if_that_helps(lab):
    jobs = {size: Job(lab, size) for size in ("4G", "5G", "9G")}
    ids = {size: start_low(lab, job, mem=size) for size, job in jobs.items()}
    lab.colleague("'4GiB'")
    whole = lab.waiter()
    assert not whole.done(1)
    whole.kill()
    lab.colleague("'10GiB'")
    assert [lab.states()[id] for id in ids.values()] == ["running", "running", "parked"]


@needs_root
def test_it_gives_way_to_another_user(lab):
    start_low(lab, job := Job(lab))
    colleague = lab.user(1001, umask=0o077)
    colleague("dev = acquire()")
    assert (lab.machine.used(0), lab.machine.parks) == (0, 1)
    colleague("dev.release()")
    lab.command("resume", 1)
    job.check_runs()


#: The launcher records no return, as when the job ends at once, and it is slow to record the end.
RECORDS_ONLY_THE_END = """
import sys, time
if "_queue.runner" in " ".join(sys.orig_argv):
    from gpusession._store.recorder import Recorder
    conclude = Recorder.conclude
    def conclude_later(*arguments, **options):
        time.sleep(1)
        return conclude(*arguments, **options)
    Recorder.unpark, Recorder.conclude = lambda *_, **__: None, conclude_later
"""


@pytest.mark.slow
def test_resume_succeeds_for_a_job_that_ends_as_soon_as_it_is_back(lab):
    (lab.folder / "sitecustomize.py").write_text(RECORDS_ONLY_THE_END)
    path = f"{lab.folder}:{lab.env['PYTHONPATH']}"
    [id] = lab.submit("--mem", "20G", *(job := Job(lab)).words, PYTHONPATH=path)
    job.check_runs()
    assert lab.command("park", id).returncode == 0
    (lab.folder / "stop").touch()
    resumed = lab.command("resume", id)
    assert resumed.returncode == 0, resumed.stderr
    eventually(lambda: lab.states()[id] == "done")


def test_park_and_resume_by_hand(lab):
    [id] = lab.submit(*(job := Job(lab)).words)
    job.check_runs()
    assert lab.command("park", id).returncode == 0
    assert (lab.machine.used(0), lab.states()[id]) == (0, "parked")
    holder, waiter = lab.colleague("timeout=0"), lab.waiter()
    assert "ahead of all waiters" in lab.command("resume", id).stderr
    holder.kill()
    job.check_runs()
    assert not waiter.done()
    finish(lab)
    assert [lab.command(word, n).returncode for word in ("park", "resume") for n in (id, 99)] == [
        2
    ] * 4


@pytest.mark.slow
def test_it_goes_on_waiting_while_an_outsider_has_its_memory(lab):
    [id] = lab.submit("--mem", "4G", *(job := Job(lab, "job", 2000)).words)
    job.check_runs()
    lab.command("park", id)
    outsider = lab.outsider(0, 22 * GiB)
    assert "as soon as it has room" in lab.command("resume", id).stderr
    outsider.kill()
    job.check_runs()


def test_park_tries_again_if_it_catches_the_ledger_locked(lab):
    [id] = lab.submit("--mem", "8G", *(job := Job(lab)).words)
    job.check_runs()
    lab.machine.stall("after", "Lock")
    commands = command_line(lab).start(f"main(['park', '{id}'])")
    eventually(lambda: lab.machine.is_stalled)
    with open(lab.ledger / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        lab.machine.go_on()
        eventually(lambda: "inside the ledger's lock" in (lab.state / f"logs/{id}.log").read_text())
    assert commands.result() == 0
    assert lab.machine.used(0) == 0


WORKS_AND_THEN_RESTS = """
import os, time
from testbed.standin import MiB, cuda
cuda.context(); pointer = cuda.alloc(MiB)
while not os.path.exists("rest"):
    cuda.work(pointer); time.sleep(0.5)
time.sleep(600)
"""


@pytest.mark.slow
def test_its_time_away_does_not_make_it_idle(lab):
    lab.env["GPUSESSION_IDLE"] = "3s"
    [id] = lab.submit("--mem", "8G", sys.executable, "-c", WORKS_AND_THEN_RESTS, cwd=lab.folder)
    eventually(lambda: any(lease["working"] for lease in lab.leases()))
    assert lab.command("park", id).returncode == 0
    (lab.folder / "rest").touch()
    time.sleep(6)
    resumed = time.monotonic()
    lab.command("resume", id)
    eventually(lambda: "has been idle" in (lab.state / f"logs/{id}.log").read_text())
    assert time.monotonic() - resumed > 3


@pytest.mark.parametrize("managed", [False, True])
def test_its_processes_and_sub_leases_park_together_or_not_at_all(build, managed):
    lab = build(yama=True)
    jobs = Job(lab, "a", 100, "claim"), Job(lab, "b", 100, "claim", *["managed"] * managed)
    line = f"{shlex.join(jobs[0].words)} & sleep 0.5; {shlex.join(jobs[1].words)} | cat; wait"
    [id] = lab.submit("--mem", "8G", "sh", "-c", line)
    for job in jobs:
        job.check_runs()
    done = lab.command("park", id)
    if managed:
        assert (done.returncode, "managed memory" in done.stderr) == (1, True)
    else:
        assert lab.machine.used(0) == 0
        lab.colleague("timeout=0").kill()
        assert lab.command("resume", id).returncode == 0
    for job in jobs:
        job.check_runs()
    [lease] = lab.leases()
    assert [lease["memory"], *(part["memory"] for part in lease["parts"])] == [
        8 * GiB,
        2 * GiB,
        2 * GiB,
    ]
    finish(lab)


@pytest.mark.parametrize(
    ("machine", "options", "mebibytes", "why"),
    [
        ({"driver": "550.54"}, [], 1, "needs driver 570"),
        ({"parking": None}, [], 1, "cannot move its memory"),
        ({"pids": "hidden"}, [], 1, "as in a container"),
        ({}, ["--count", "2"], 1, "several GPUs"),
        ({}, [], 2**22, "of RAM"),
    ],
)
@pytest.mark.slow
def test_where_it_cannot_be_parked_it_runs_on_and_says_why(build, machine, options, mebibytes, why):
    lab = build(Gpu(5000 * GiB), Gpu(5000 * GiB), **machine)
    id = start_low(lab, job := Job(lab, "job", mebibytes), *options, mem="1.0")
    waiter = lab.waiter("count=2")
    eventually(lambda: why in lab.command("logs", id).stdout)
    eventually(lambda: not lab.leases()[0]["can_park"])
    job.check_runs()
    assert (waiter.done(), why in lab.command("park", id).stderr) == (False, True)
    finish(lab)


def test_processes_that_might_share_gpu_memory_are_not_parked(lab):
    (events := lab.folder / "cuda.shm.0.1.1").write_text("x")
    job = lab.process(prefix=(sys.executable, "-m", "gpusession", "run", "--"))
    job(f"import mmap; kept = mmap.mmap(os.open({str(events)!r}, os.O_RDWR), 1); cuda.context()")
    job(f"import subprocess; child = subprocess.Popen({(other := Job(lab)).words})")
    other.check_runs()
    assert "might share GPU memory" in lab.command("park", 1).stderr
    other.check_runs()


def test_a_process_that_may_not_be_traced_is_left_unharmed(build):
    lab = build(yama=True)
    job = Job(lab)
    [id] = lab.submit("sh", "-c", f"env -u GPUSESSION_CAP {shlex.join(job.words)}; true")
    job.check_runs()
    assert "may not be traced" in lab.command("park", id).stderr
    job.check_runs()


def test_run_is_not_parked_without_a_store_to_resume_it_from(lab):
    lab.state.write_text("in the way")
    job = Job(lab)
    launcher = lab.process(prefix=(*RUN, "--priority", "low", *job.words, "--"))
    job.check_runs()
    waiter = lab.waiter(GPUSESSION_STATE=str(lab.folder / "colleague"))
    eventually(lambda: "could not be resumed" in launcher.said)
    job.check_runs()
    assert (waiter.done(), lab.machine.parks) == (False, 0)


@pytest.mark.parametrize("how", ["ctrl-c", "term", "cancel"])
@pytest.mark.slow
def test_a_parked_command_is_killed_and_its_handler_never_runs(lab, how):
    job = Job(lab, "job", 100, "handler")
    launcher = lab.process(prefix=(*RUN, "--priority", "low", *job.words, "--"))
    job.check_runs()
    lab.colleague()
    if how == "cancel":
        assert lab.command("cancel", 1).returncode == 0
    else:
        os.killpg(launcher.pid, signal.SIGINT) if how == "ctrl-c" else launcher.signal(
            signal.SIGTERM
        )
    code = {"ctrl-c": signal.SIGINT, "term": signal.SIGTERM, "cancel": signal.SIGKILL}[how]
    assert launcher.process.wait(30) == -code
    assert (len(lab.leases()), lab.status()["queue"]) == (1, [])
    assert lab.history()[0]["note"] == "It was ended while it was parked."


@pytest.mark.slow
def test_the_time_limit_counts_only_running_time(lab):
    commands = command_line(lab)  # Its start must not use up the job's time.
    [id] = lab.submit("--max-time", "3", *(job := Job(lab)).words)
    job.check_runs()
    assert commands(f"main(['park', '{id}'])") == 0
    time.sleep(3)
    assert lab.states()[id] == "parked"
    lab.command("resume", id)
    assert (lab.command("wait").returncode, lab.states()[id]) == (1, "timeout")


SWEEP = """
from testbed import busy
pool = gpusession.Executor(mem=0.5, priority="low")
futures = [pool.submit(busy.main, *arguments) for arguments in {}]
"""


@pytest.mark.slow
def test_an_executors_tasks_give_way_and_come_back(build):
    lab = build(yama=True)
    jobs = [Job(lab, name) for name in "ab"]
    caller = lab.process()
    caller(SWEEP.format([job.arguments for job in jobs]))
    for job in jobs:
        job.check_runs()
    lab.colleague().kill()
    assert lab.machine.parks == 2
    for job in jobs:
        job.check_runs()
    (lab.folder / "stop").touch()
    assert len(caller("{future.result() for future in futures}")) == 2
    assert [(job["state"], job["parks"]) for job in lab.history()[:2]] == [("done", 1)] * 2


@pytest.mark.slow
def test_a_parked_task_comes_back_after_the_ledger_was_deleted(lab):
    lab.process()(SWEEP.format([(job := Job(lab)).arguments]))
    job.check_runs()
    urgent = lab.colleague()
    for file in list(lab.ledger.iterdir()):
        file.unlink(missing_ok=True)
    eventually(lambda: any(lease["parked_seconds"] for lease in lab.leases()))
    urgent.kill()
    job.check_runs()
    time.sleep(2)  # Its own entry takes the place of the one that was kept for it.
    assert [lease["label"] is not None for lease in lab.leases()] == [True]
    (lab.folder / "stop").touch()
    eventually(lambda: not lab.leases())


def test_a_grant_to_come_back_is_given_up_although_its_record_was_just_deleted(lab):
    task, launcher = lab.holder("0.5"), lab.process()
    task.signal(signal.SIGSTOP)  # Like a parked task, it cannot write its record again.
    launcher("""
        from gpusession._gpu.machine import Machine
        from gpusession._parking.lease import ParkableLease
        machine = Machine()
        [record] = machine.ledger.read(machine.uuids).leases
        lease = ParkableLease(machine, record, None)
        lease.give_up()
        machine.ledger.locked(lease.take_back, deadline=None)
        os.unlink(f"{machine.ledger.location.path}/{record.id}.json")
        lease.give_up()
    """)
    [lease] = lab.leases()
    assert lease["pid"] == task.pid
    assert lease["parked_seconds"] is not None


FAIL_TWICE = """
import sys
if "_queue.runner" in " ".join(sys.orig_argv):
    from gpusession._parking.parker import Parker
    errors, is_really_free = [MemoryError("a passing fault")] * 2, Parker._is_really_free
    def fail_twice(parker):
        if errors:
            raise errors.pop()
        return is_really_free(parker)
    Parker._is_really_free = fail_twice
"""


def test_a_job_comes_back_after_an_unforeseen_error_on_its_way(lab):
    (lab.folder / "sitecustomize.py").write_text(FAIL_TWICE)
    lab.env["PYTHONPATH"] = f"{lab.folder}:{lab.env['PYTHONPATH']}"
    id = start_low(lab, job := Job(lab))
    assert lab.command("park", id).returncode == 0
    assert lab.command("resume", id).returncode == 0
    job.check_runs()
    assert lab.command("logs", id).stdout.count("MemoryError: a passing fault") == 1


def test_parked_tasks_die_with_their_caller(lab):
    caller = lab.process()
    caller(SWEEP.format([(job := Job(lab)).arguments]))
    job.check_runs()
    lab.colleague()
    caller.kill()
    eventually(lambda: len(lab.leases()) == 1 and not lab.detached())


def test_simulated_jobs_are_parked_too(lab):
    lab.env["GPUSESSION_SIMULATE"] = "1x8GiB"
    [id] = lab.submit("--priority", "low", "sleep", "60")
    eventually(lab.leases)
    lab.colleague()
    assert lab.states()[id] == "parked"


def test_doctor_says_whether_the_machine_can_park(build):
    assert "GPU 0 can park jobs" in build().command("doctor").stdout
    old = build(driver="550.54").command("doctor")
    assert "GPU 0 cannot park: parking needs driver 570" in old.stdout


#: It works until told to go on, and then needs 3 GiB.
GROWING = """
import os, sys, time
from testbed.capped import need
from testbed.standin import cuda
cuda.context()
while not os.path.exists(sys.argv[1]):
    time.sleep(0.02)
os.unlink(sys.argv[1])
need(3)
"""


@pytest.mark.slow
def test_a_jobs_figures_add_up_over_its_attempts(lab):
    lab.command("run", "--mem", "4G", "--label", "job", sys.executable, "-m", "testbed.capped", 1)
    gate = lab.folder / "gate"
    [id] = lab.submit("--mem", "auto", "--label", "job", sys.executable, "-c", GROWING, gate)

    def park_once():
        eventually(lambda: lab.machine.used(0))
        assert lab.command("park", id).returncode == 0
        assert lab.command("resume", id).returncode == 0

    park_once()
    holder = lab.colleague("'21.3GiB'")  # It leaves too little for any retry.
    gate.touch()
    eventually(lambda: lab.states()[id] == "queued")
    earlier, later = lab.history()[1], lab.history()[1]
    assert later["ran"] == earlier["ran"]
    assert later["waited"] > earlier["waited"]
    holder.kill()
    park_once()
    gate.touch()
    eventually(lambda: lab.states()[id] == "done")
    job = lab.history()[1]
    assert job["attempts"] == 2
    assert job["parks"] == 2


WITH_ITS_OWN_TASKS = """
import os, sys, time, gpusession
def task(path):
    open(path, "w").close()
    while os.path.exists(path):
        time.sleep(0.02)
    for _ in range(20):
        time.sleep(0.05)
with gpusession.Executor("2GiB", max_time=5) as pool:
    list(pool.map(task, sys.argv[1:]))
"""


@pytest.mark.slow
def test_the_tasks_of_a_parked_job_do_not_time_out(lab):
    marks, commands = [lab.folder / name for name in "ab"], command_line(lab)
    [id] = lab.submit("--priority", "low", sys.executable, "-c", WITH_ITS_OWN_TASKS, *marks)
    eventually(lambda: all(mark.exists() for mark in marks))
    assert commands(f"main(['park', '{id}'])") == 0
    for mark in marks:  # Until now the tasks could not end, however long the park took.
        mark.unlink()
    time.sleep(7)
    lab.command("resume", id)
    assert lab.command("wait").returncode == 0
    assert [job["state"] for job in lab.history()] == ["done"] * 3


def test_parking_a_job_twice_is_no_error(lab):
    [id] = lab.submit(*(job := Job(lab)).words)
    job.check_runs()
    lab.command("park", id)
    again = lab.command("park", id)
    assert again.returncode == 0
    assert "not parked" not in again.stderr
    assert "0 MiB of 0 MiB" not in lab.command("status").stdout
