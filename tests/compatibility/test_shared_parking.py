"""Low and parked leases of release 46dd17f and of today's code, in one ledger and one store."""

import psutil
import pytest

from testbed.lab import eventually, has_ended, kill
from testbed.standin import GiB
from tests.parking.conftest import Job, start_low

from .releases import both_ways
from .watching import GPUSESSION, wait_for_states

slow = pytest.mark.slow


@pytest.fixture
def lab(build):
    lab = build(1, parking=0.0, yama=True)
    yield lab
    assert lab.machine.traps == 0


@pytest.fixture
def owner(lab, view, one):
    """The code that launches the job."""
    return view(one, lab)


@pytest.fixture
def visitor(lab, view, other):
    """The code that meets it."""
    return view(other, lab)


def shown(lab):
    """What `status` says of each lease's priority and parking."""
    keys = "label", "priority", "memory", "parked_memory"
    return {tuple(lease[key] for key in keys) for lease in lab.leases()}


def launch(lab, launcher, job):
    """It is job 1. Gives its process."""
    lab.process(prefix=(*GPUSESSION, launcher, "--mem", "20G", *job.words, "--"))
    job.check_runs()
    [pid] = lab.machine.processes(0)
    eventually(lambda: [lease["pid"] for lease in lab.leases()] == [pid])  # First, the launcher's.
    process = psutil.Process(pid)
    assert process.cmdline()[: len(job.words)] == job.words
    return process


def tracer_of(process):
    with open(f"/proc/{process.pid}/status") as status:
        [pid] = (int(line.split()[1]) for line in status if line.startswith("TracerPid:"))
    return psutil.Process(pid) if pid else None


def succeeds(lab, *words):
    done = lab.command(*words)
    assert done.returncode == 0, done.stderr


@slow
@both_ways
def test_a_low_job_is_parked_for_the_others_waiter_and_comes_back(owner, visitor):
    id = start_low(owner, job := Job(owner), "--label", "low")
    eventually(lambda: visitor.leases()[0]["can_park"])
    assert shown(visitor) == {("low", "low", 20 * GiB, None)}

    urgent = visitor.colleague("'8GiB', label='urgent'")
    assert (owner.states()[id], owner.machine.used(0)) == ("parked", 0)
    both = {("low", "low", 0, 20 * GiB), ("urgent", "normal", 8 * GiB, None)}
    assert shown(owner) == shown(visitor) == both

    urgent.kill()
    job.check_runs()
    assert shown(visitor) == {("low", "low", 20 * GiB, None)}
    (owner.folder / "stop").touch()
    wait_for_states(owner, {id: "done"})
    assert visitor.history()[0]["parks"] == 1


@slow
@both_ways
def test_a_low_waiter_stands_behind_the_others_later_one(owner, visitor):
    holder = owner.colleague()
    low = owner.process(prefix=(*GPUSESSION, "run", "--priority", "low", "--"))
    eventually(lambda: "waiting for" in low.said)
    normal = visitor.waiter()
    for side in (owner, visitor):
        line = [(waiter["pid"], waiter["priority"]) for waiter in side.status()["queue"]]
        assert line == [(normal.pid, "normal"), (low.pid, "low")]
    holder.kill()
    assert normal.result() == 0
    normal.kill()
    assert low("acquire(0.5).index") == 0


@slow
@both_ways
def test_a_pickled_status_with_a_parked_lease_and_a_timeout_are_opened(owner, visitor):
    start_low(owner, Job(owner))
    succeeds(owner, "park", 1)
    pickled = owner.process()("""
        import pickle
        pickle.dumps((status(), gpusession.TaskTimeoutError("It ran for too long.")))
    """)
    assert visitor.process()(f"""
        import pickle
        machine, error = pickle.loads({pickled!r})
        assert isinstance(error, gpusession.TaskTimeoutError)
        assert "parked" in repr(machine)
        machine.to_dict()["gpus"][0]["leases"][0]["parked_memory"], str(error)
    """) == (20 * GiB, "It ran for too long.")


@both_ways
@pytest.mark.parametrize("launcher", ["submit", pytest.param("run", marks=slow)])
def test_the_other_parks_resumes_and_cancels_it(owner, visitor, launcher):
    process = launch(owner, launcher, job := Job(owner))
    succeeds(visitor, "park", 1)
    assert (owner.states()[1], owner.machine.used(0)) == ("parked", 0)
    succeeds(visitor, "resume", 1)
    job.check_runs()
    succeeds(visitor, "cancel", 1)
    wait_for_states(owner, {1: "cancelled"})
    eventually(lambda: has_ended(process) and not owner.leases())


@slow
@both_ways
def test_the_other_cancels_it_while_it_is_parked(owner, visitor):
    process = launch(owner, "submit", Job(owner, "job", 100, "handler"))
    succeeds(owner, "park", 1)
    succeeds(visitor, "cancel", 1)
    wait_for_states(owner, {1: "cancelled"})
    eventually(lambda: has_ended(process) and not owner.leases() and not owner.detached())


@slow
@both_ways
@pytest.mark.parametrize("victims", ["launcher", "launcher and tracer", "tracer, then launcher"])
def test_the_other_resumes_it_after_its_launcher_was_killed(owner, visitor, victims):
    process = launch(owner, "submit", job := Job(owner))
    launcher = process.parent()
    succeeds(owner, "park", 1)
    tracer = tracer_of(process)
    if victims == "tracer, then launcher":  # The launcher has time to start another tracer.
        kill([tracer])
        eventually(lambda: tracer_of(process))
    kill([launcher, tracer] if victims == "launcher and tracer" else [launcher])

    succeeds(visitor, "resume", 1)
    job.check_runs()
    wait_for_states(owner, {1: "running"})
    eventually(lambda: [lease["memory"] for lease in owner.leases()] == [20 * GiB])
    succeeds(visitor, "cancel", 1)
    eventually(lambda: has_ended(process) and not owner.leases())
