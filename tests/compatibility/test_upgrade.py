"""The package is upgraded beneath processes of release 46dd17f, which must still do their work.

Those processes import some modules, and start their helpers by name, only when they need them:

- A supervisor or `run` that starts a job imports the sizer for ``--mem auto``, the MPS client for
  ``--mps``, and the parker for ``--priority low``. The MPS client starts its daemon's supervisor.
- It imports the reader of the host's memory where the GPU is a NUMA node.
- It imports the parker for any other job at `park`, and `explain` when a job has failed.
- Each time that it parks a job, it starts a tracer. So does a notebook, which starts a relay too.
- `wait` starts a runner where the queue has none.
- A job's Python loads the boot folder and the caps from the paths that its launcher has set.

After the upgrade these tests only read the store. A command such as `wait` would start a runner of
today's, which would hide a failure. `history` is asked only once the jobs have ended.
"""

import contextlib
import os
import shlex
import sys

import pytest

from testbed.kernel import Kernel
from testbed.lab import eventually
from testbed.standin import GiB, Gpu, MiB
from tests.caps.test_jax import POOL_LIMIT
from tests.gpu.test_mps import with_mps
from tests.parking.conftest import Job, start_low

from .releases import SECOND, TODAY, upgrade
from .watching import (
    GPUSESSION,
    NEEDS,
    all_logs,
    counted,
    starts,
    wait_for_states,
)

slow = pytest.mark.slow
BROKEN = "raise RuntimeError('CUDA driver version is insufficient for CUDA runtime version')"
CAUSE = "driver_mismatch"


@pytest.fixture
def gpu():
    return Gpu()


@pytest.fixture
def lab(build, view, gpu):
    """Its processes have the release until `upgraded` is called, and today's code after that."""
    lab = with_mps(build(gpu, parking=0.0, yama=True, seed=os.urandom(8)))
    yield view(SECOND, lab)
    assert lab.machine.traps == 0


@pytest.fixture
def upgraded(site):
    return lambda: upgrade(site(SECOND))


def wait_until_in_line(lab):
    eventually(lambda: lab.status()["queue"])


def gives_way_and_comes_back(lab, job, id):
    urgent = lab.colleague("timeout=30")
    assert (lab.states()[id], lab.machine.used(0)) == ("parked", 0)
    urgent.kill()
    job.check_runs()
    wait_for_states(lab, {id: "running"})


def finishes(lab, id):
    (lab.folder / "stop").touch()
    wait_for_states(lab, {id: "done"})
    assert "Traceback" not in all_logs(lab)


def by_id(lab):
    return {job["id"]: job for job in lab.history()}


def submit_for_later(lab, *batches):
    """Each follows a first job, so the runner forks its supervisor only when that has ended."""
    gate = lab.folder / "gate"
    # With a job queued throughout, one runner stays. None is then upgraded amid its own imports.
    holder = lab.colleague()
    [first] = lab.submit("--mem", "1G", "sh", "-c", f"until [ -e {gate} ]; do sleep 0.05; done")
    ids = [lab.submit("--after", first, *words)[0] for words in batches]
    holder.kill()
    wait_for_states(lab, {first: "running"})
    # A later `submit` may have started a new runner, which no upgrade survives in mid-import.
    eventually(lambda: runner_is_listening(lab))
    return gate, ids


def runner_is_listening(lab):
    [fifo] = lab.state.glob("runners/*.fifo")
    try:
        os.close(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK))
    except OSError:  # Nobody has it open for reading.
        return False
    return True


def test_queued_jobs_of_each_kind_start_and_end(lab, upgraded):
    gate, [plain, auto, low, failing, late] = submit_for_later(
        lab,
        ["--mem", "4G", *NEEDS, 1],
        ["--mem", "auto", *NEEDS, 1],
        ["--mem", "4G", "--priority", "low", *NEEDS, 1],
        ["--mem", "4G", sys.executable, "-c", BROKEN],
        ["--mem", "4G", "--max-time", "0.2", "sleep", 60],
    )
    upgraded()
    gate.touch()
    wait_for_states(
        lab, {plain: "done", auto: "done", low: "done", failing: "failed", late: "timeout"}
    )
    jobs = by_id(lab)
    assert (jobs[failing]["exit"], jobs[failing]["cause"]) == (1, CAUSE)
    assert [jobs[id]["note"] for id in (plain, auto, low)] == [None] * 3
    assert all_logs(lab).count("Traceback") == 1


@slow
def test_queued_jobs_are_capped_and_one_runs_under_mps(lab, upgraded):
    *preparation, limit = POOL_LIMIT.strip().splitlines()
    pool = "\n".join([*preparation, f"print('limit', {limit})"])
    gate, [capped, hard] = submit_for_later(
        lab,
        ["--mem", "8G", sys.executable, "-c", pool],
        ["--mem", "4G", "--mps", "sh", "-c", "test -S $CUDA_MPS_PIPE_DIRECTORY/control"],
    )
    upgraded()
    gate.touch()
    wait_for_states(lab, {capped: "done", hard: "done"})
    assert f"limit {7 * GiB}" in all_logs(lab)
    assert "Traceback" not in all_logs(lab)


@slow
@pytest.mark.parametrize("gpu", [Gpu(file_cache=GiB)], ids=["GH200"])
def test_a_queued_job_starts_on_a_gpu_that_holds_linuxs_file_cache(lab, upgraded):
    gate, [id] = submit_for_later(lab, ["--mem", "4G", *NEEDS, 1])
    upgraded()
    gate.touch()
    finishes(lab, id)


@slow
def test_a_queued_job_is_sized_by_its_history_and_retried_with_more(lab, upgraded):
    assert lab.command("run", "--mem", "4G", "--label", "job", *NEEDS, 1).returncode == 0
    gate, [growing] = submit_for_later(lab, ["--mem", "auto", "--label", "job", *NEEDS, 3])
    # The release's runner leaves once nothing is queued, and would then miss the retry.
    [last] = lab.submit("--after", growing, "true")
    upgraded()
    gate.touch()
    wait_for_states(lab, {growing: "done", last: "done"})
    job = by_id(lab)[growing]
    assert job["attempts"] == 2
    assert job["memory"] < 8 * GiB


@slow
def test_a_low_job_that_starts_afterwards_gives_way(lab, upgraded):
    job = Job(lab)
    gate, [id] = submit_for_later(lab, ["--priority", "low", "--mem", "20G", *job.words])
    upgraded()
    gate.touch()
    job.check_runs()
    gives_way_and_comes_back(lab, job, id)
    finishes(lab, id)


@slow
def test_a_running_low_job_first_gives_way_afterwards(lab, upgraded):
    id = start_low(lab, job := Job(lab))
    eventually(lambda: lab.leases()[0]["can_park"])
    upgraded()
    gives_way_and_comes_back(lab, job, id)
    finishes(lab, id)


def test_a_parked_job_comes_back_and_gives_way_again(lab, upgraded):
    id = start_low(lab, job := Job(lab))
    urgent = lab.colleague()
    assert lab.states()[id] == "parked"
    upgraded()
    urgent.kill()
    job.check_runs()
    gives_way_and_comes_back(lab, job, id)
    finishes(lab, id)
    assert (lab.machine.parks, by_id(lab)[id]["parks"]) == (2, 2)


@slow
@pytest.mark.parametrize("launcher", ["submit", "run"])
def test_a_normal_job_is_parked_by_hand_afterwards(lab, upgraded, launcher):
    job = Job(lab)
    lab.process(prefix=(*GPUSESSION, launcher, "--mem", "20G", *job.words, "--"))
    job.check_runs()
    upgraded()
    parked = lab.command("park", 1)
    assert parked.returncode == 0, parked.stderr + all_logs(lab)
    assert (lab.states()[1], lab.machine.used(0)) == ("parked", 0)
    assert lab.command("resume", 1).returncode == 0
    job.check_runs()
    finishes(lab, 1)


@slow
def test_a_waiting_run_of_low_priority_starts_and_gives_way(lab, upgraded):
    holder, job = lab.colleague(), Job(lab)
    run = lab.process(prefix=(*GPUSESSION, "run", "--priority", "low", *job.words, "--"))
    wait_until_in_line(lab)
    upgraded()
    holder.kill()
    job.check_runs()
    gives_way_and_comes_back(lab, job, 1)
    finishes(lab, 1)
    assert run.process.wait(30) == 0
    assert "Traceback" not in run.said


@slow
def test_a_waiting_run_is_retried_and_its_failure_is_explained(lab, upgraded):
    assert lab.command("run", "--mem", "4G", "--label", "job", *NEEDS, 1).returncode == 0
    holder = lab.colleague()
    program = f"from testbed.capped import need; need(3); {BROKEN}"
    options = "--mem", "auto", "--label", "job"
    run = lab.process(prefix=(*GPUSESSION, "run", *options, sys.executable, "-c", program))
    wait_until_in_line(lab)
    upgraded()
    holder.kill()
    assert run.process.wait(40) == 1
    job = by_id(lab)[2]
    assert (job["state"], job["attempts"], job["cause"]) == ("failed", 2, CAUSE), run.said


@slow
def test_a_running_wait_starts_a_killed_runner_again(lab, upgraded):
    holder = lab.colleague()
    lines = [counted(lab, name) for name in "abc"]
    ids = lab.submit("--file", "-", stdin="\n".join(lines))
    lab.kill_the_queue()
    # A puppet's processes are spared by `kill_the_queue`, and by the shell's `exec` this is one.
    wait = lab.process(prefix=("sh", "-c", f"exec {shlex.join(GPUSESSION)} wait"))
    wait_until_in_line(lab)  # It has started a runner, so it has imported all that it needs.
    upgraded()
    lab.kill_the_queue()
    holder.kill()
    wait_for_states(lab, dict.fromkeys(ids, "done"))
    assert wait.process.wait(30) == 0, wait.said
    assert starts(lab) == ["a", "b", "c"]


NOTEBOOK = """
from gpusession import acquire, status
from testbed.standin import MiB, cuda
dev = acquire("20GiB", park_after="0.2s")
cuda.context()
pointer = cuda.alloc(500 * MiB)
"""


@slow
def test_a_notebook_is_parked_afterwards_and_comes_back_for_its_next_cell(lab, upgraded):
    with contextlib.closing(Kernel(lab)) as kernel:
        assert "error" not in kernel.run(NOTEBOOK)
        # The release's `history` fails if it reads the store while that is still an empty file.
        store = lab.state / "jobs.db"
        eventually(lambda: store.exists() and store.stat().st_size and lab.states())
        eventually(lambda: lab.leases()[0]["can_park"])
        upgraded()
        urgent = lab.colleague("timeout=30")
        assert lab.machine.used(0) == 0
        wait_for_states(lab, {1: "parked"})
        # While it is parked, it reads the GPU through its relay.
        outputs = kernel.run("%%parked\nstatus().gpus[0].total")
        assert outputs["execute_result"]["data"]["text/plain"] == str(24 * GiB)
        urgent.kill()
        assert "error" not in kernel.run("cuda.work(pointer)")
        assert (lab.machine.used(0), lab.machine.parks) == (1000 * MiB, 1)


@slow
def test_with_the_releases_runner_alive_todays_submit_runs_every_job_once(lab, upgraded):
    holder = lab.colleague()
    earlier, later = ([f"{batch}{n}" for n in range(6)] for batch in ("earlier", "later"))

    def submit(names):
        lines = "\n".join(counted(lab, name) for name in names)
        return lab.submit("--mem", "8G", "--file", "-", stdin=lines)

    ids = submit(earlier)
    wait_until_in_line(lab)
    upgraded()
    ids += submit(later)
    holder.kill()
    wait_for_states(lab, dict.fromkeys(ids, "done"))
    eventually(lambda: not lab.detached())
    assert sorted(starts(lab)) == earlier + later


@slow
def test_todays_runner_takes_over_and_so_the_last_job_is_retried(lab, view):
    """The release's runner leaves once the last job has started, and so never retries that one."""
    today = view(TODAY, lab)
    assert today.command("run", "--mem", "4G", "--label", "job", *NEEDS, 1).returncode == 0
    holder = lab.colleague()
    [earlier] = lab.submit("sh", "-c", counted(lab, "earlier"))
    wait_until_in_line(lab)
    line = f"{counted(lab, 'later')}; sleep 2; exec {shlex.join(NEEDS)} 3"
    [later] = today.submit("--mem", "auto", "--label", "job", "sh", "-c", line)
    holder.kill()
    wait_for_states(lab, {earlier: "done", later: "done"})
    # Different requests stand in line together, and a new runner's may join it in either order.
    assert sorted(starts(lab)) == ["earlier", "later", "later"]
