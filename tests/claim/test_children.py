"""A child inherits the pin and the cap, and its own claims come out of its parent's lease."""

import signal

import pytest

from gpusession import AcquireTimeoutError, NoGpuError
from testbed.lab import eventually
from testbed.standin import GiB, MiB

OFFER = 24 * GiB - 256 * MiB
IMPORTS = "import multiprocessing; from testbed import child_tasks\n"


def child_of(lab, parent, **settings):
    """A process with the environment that a child of `parent` would have."""
    return lab.process(**parent("dict(os.environ)") | settings)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_share_their_parents_lease(build, method):
    lab = build(2)
    job = lab.holder("0.5, devices=[1]")
    lab.holder("0.5, devices=[1]")
    results = job(
        IMPORTS
        + f"""
with multiprocessing.get_context({method!r}).Pool(4, maxtasksperchild=1) as pool:
    results = pool.map(child_tasks.fill_a_quarter, range(6), chunksize=1)
results
"""
    )
    assert {(index, leases) for index, leases, _ in results} == {(1, 2)}
    assert max(parts for *_, parts in results) <= 2
    assert lab.machine.peak(1) <= OFFER // 2
    assert [lease["pid"] for lease in lab.leases()].count(job.pid) == 1


@pytest.mark.slow
def test_joblib_workers_claim_for_themselves_and_follow_a_new_pin(build):
    lab = build(2)
    job = lab.process()
    job(
        IMPORTS
        + "from joblib import Parallel, delayed\n"
        + "def each(f): return Parallel(2)(delayed(f)(n) for n in range(4))"
    )
    assert set(job("each(child_tasks.pin)")) == {None}
    assert set(job("dev = acquire(0.6, devices=[1]); each(child_tasks.pin)")) == {"1"}
    assert {result[:2] for result in job("each(child_tasks.fill_a_quarter)")} == {(1, 1)}
    assert set(job("dev.release(); acquire(0.5, devices=[0]); each(child_tasks.pin)")) == {"0"}


def test_a_fork_server_does_not_keep_an_old_pin(build):
    job = build(2).process()
    job(
        IMPORTS
        + """
def pin_of_a_worker():
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(child_tasks.pin)
"""
    )
    assert job("dev = acquire(devices=[0]); pin_of_a_worker()") == "0"
    assert job("dev.release(); pin_of_a_worker()") is None
    assert job("dev = acquire(devices=[1]); pin_of_a_worker()") == "1"


def test_what_the_parent_uses_is_not_on_offer(build):
    lab = build(1)
    parent = lab.holder("'12GiB'", uses=4 * GiB)
    first = child_of(lab, parent)
    assert first("dev = acquire(); dev.memory") == 8 * GiB - 500 * MiB
    assert lab.status()["gpus"][0]["available"] == OFFER - 12 * GiB
    second = child_of(lab, parent).wait_in_line("acquire('2GiB').memory")
    first.kill()
    assert second.result() == 2 * GiB
    second.kill()
    for size in ("13GiB", "10GiB"):
        with pytest.raises(NoGpuError, match="inherited"):
            child_of(lab, parent)(f"acquire({size!r})")


def test_a_sub_lease_passes_a_waiter_and_outlives_its_parent(build):
    lab = build(1)
    parent = lab.holder("0.75")
    waiter = lab.waiter("0.75")
    child = child_of(lab, parent)
    child("acquire(0.5, timeout=0)")
    parent.signal(signal.SIGKILL)
    eventually(lambda: [lease["pid"] for lease in lab.leases()] == [child.pid])
    assert not waiter.done(within=0.3)
    child.kill()
    assert waiter.result() == 0


@pytest.mark.parametrize("cuda_first", [False, True])
def test_ranks_adopt_the_jobs_gpus(build, cuda_first):
    lab = build(3)
    job = lab.holder("count=2, devices=[1, 2]")
    ranks = [child_of(lab, job, LOCAL_RANK=str(n), LOCAL_WORLD_SIZE="2") for n in range(2)]
    for number, rank in enumerate(ranks):
        rank(f"{cuda_first} and cuda.init(); dev = acquire(timeout=0)")
        assert rank("dev.device, dev.index, dev.memory") == (f"cuda:{number}", number + 1, OFFER)
        assert rank("len(cuda.visible()), len(dev.gpus), acquire(count=2) is dev") == (2, 2, True)
    assert [lease["pid"] for lease in lab.leases()] == [job.pid] * 2
    assert child_of(lab, ranks[1])("acquire(0.25, timeout=0).index") == 2


def test_ranks_that_share_a_gpu_divide_it(build):
    lab = build(1)
    job = lab.holder("'12GiB'")
    ranks = [child_of(lab, job, LOCAL_RANK=str(n), LOCAL_WORLD_SIZE="3") for n in range(3)]
    assert [rank("dev = acquire(timeout=0); dev.device, dev.memory") for rank in ranks] == [
        ("cuda:0", 4 * GiB)
    ] * 3
    with pytest.raises(AcquireTimeoutError):
        ranks[0]("dev.resize('5GiB')")
    with pytest.raises(NoGpuError, match="3 ranks share"):
        child_of(lab, job, LOCAL_RANK="1", LOCAL_WORLD_SIZE="3")("acquire('12GiB')")


def test_ranks_without_a_job_are_told_how_to_start_one(build):
    rank = build(2).holder(LOCAL_RANK="1", LOCAL_WORLD_SIZE="2")
    assert "gpusession run --count 2" in rank.said


@pytest.mark.parametrize("pool", ["multiprocessing", "joblib"])
def test_a_worker_is_told_that_its_own_pool_holds_the_room(build, pool):
    job = build(2).process()
    job(IMPORTS + "from joblib import Parallel, delayed")
    job.wait_in_line(
        "multiprocessing.Pool(3).map(child_tasks.keep, range(3), chunksize=1)"
        if pool == "multiprocessing"
        else "Parallel(3, batch_size=1)(delayed(child_tasks.keep)(n) for n in range(3))"
    )
    assert "own pool hold the room" in job.said
    assert "`with gpusession.acquire" in job.said
