"""A release and today's code share one machine, whichever of them came first."""

import json
import shutil
import signal
import sys

import pytest

from gpusession import AcquireTimeoutError
from testbed.lab import eventually, needs_root
from testbed.standin import GiB
from tests.caps.test_jax import POOL_LIMIT
from tests.claim.test_queue import service_order
from tests.parking.conftest import Job
from tests.schedulers.test_slurm import shown, with_scontrol, with_shards

from .releases import FIRST, SECOND, TODAY, upgrade

both_ways = pytest.mark.parametrize("order", ["release first", "today first"])


@pytest.fixture(params=[FIRST, pytest.param(SECOND, marks=pytest.mark.slow)])
def release(request):
    return request.param


@pytest.fixture
def lab(build):
    return build(1)


@pytest.fixture
def versions(lab, using, release, order):
    versions = [using(release, lab), using(TODAY, lab)]
    return versions if order == "release first" else versions[::-1]


def child_of(lab, parent, version):
    """A process that inherits the environment of `parent`, and imports another gpusession."""
    env = parent("dict(os.environ)")
    boot = env["PYTHONPATH"].split(":")[0]
    return lab.process(**env | {"PYTHONPATH": f"{boot}:{version['PYTHONPATH']}"})


@pytest.mark.slow
def test_the_monitor_counts_the_leases_and_waiters_of_a_release(lab, using, release):
    theirs = using(release, lab)
    lab.holder("0.5", **theirs)
    lab.waiter(**theirs)
    ours = using(TODAY, lab) | {"GPUSESSION_USAGE": str(lab.folder / "usage.db")}
    assert lab.command("monitor", "--once", "--every", "1h", **ours).returncode == 0
    [user] = json.loads(lab.command("usage", "--json", **ours).stdout)["users"]
    assert (user["gpu_hours"], user["waited_hours"]) == pytest.approx((0.5, 1), rel=1e-3)


@both_ways
def test_each_counts_the_others_leases(lab, versions):
    first, second = versions
    holder, other = lab.holder("'8GiB', label='theirs'", **first), lab.process(**second)
    leases = "[(e.pid, e.label, e.memory) for e in status().gpus[0].leases]"
    assert other(leases) == [(holder.pid, "theirs", 8 * GiB)]
    with pytest.raises(AcquireTimeoutError, match="theirs"):
        other("acquire('16GiB', timeout=0)")
    other.wait_in_line("acquire('16GiB').memory")
    holder("dev.resize('4GiB')")
    assert other.result() == 16 * GiB

    holder("cuda.context(); cuda.alloc(2 * GiB); dev.release()")
    assert other("[outsider.kind for outsider in status().gpus[0].outsiders]") == ["released"]
    other.wait_in_line("current().resize(None, timeout=None)")
    holder.kill()
    other.result()


@both_ways
def test_they_stand_in_one_line(lab, versions):
    holder = lab.holder(**versions[0])
    waiters = {place: lab.waiter(**versions[place % 2]) for place in range(1, 5)}
    for version in versions:
        queue = lab.process(**version)("[waiter.pid for waiter in status().queue]")
        assert queue == [waiter.pid for waiter in waiters.values()]
    assert service_order(holder, waiters) == [1, 2, 3, 4]


@both_ways
def test_a_child_takes_a_part_of_the_others_lease(lab, versions):
    parent = lab.holder("'12GiB'", **versions[0])
    first, second = (child_of(lab, parent, version) for version in reversed(versions))
    assert first("acquire('8GiB', timeout=0).memory") == 8 * GiB
    assert first(POOL_LIMIT) == 7 * GiB
    assert parent("[part.pid for part in status().gpus[0].leases[0].parts]") == [first.pid]
    second.wait_in_line("acquire('8GiB').memory")
    first.kill()
    assert second.result() == 8 * GiB


@both_ways
def test_a_deleted_ledger_hides_neither_from_the_other(lab, versions):
    holder, other = lab.holder("0.6", **versions[0]), lab.process(**versions[1])
    other("status()")
    holder.signal(signal.SIGSTOP)
    shutil.rmtree(lab.ledger)
    with pytest.raises(AcquireTimeoutError):
        other("acquire(0.6, timeout=0)")


@both_ways
def test_what_one_has_pickled_the_other_opens(lab, versions):
    pickled, shown = lab.process(**versions[0])("""
        import pickle
        from gpusession.integrations.spark import task
        try:
            acquire("99GiB")
        except gpusession.NoGpuError as error:
            things = [error, error.reasons, gpusession.explain("CUDA error: out of memory")]
        with acquire(0.5) as dev:
            things += [dev.gpus, dev.usage()]
            pickled = pickle.dumps((things, status(), task(abs)))
        pickled, list(map(str, things))
    """)
    assert lab.process(**versions[1])(f"""
        import pickle
        things, machine, function = pickle.loads({pickled!r})
        assert "Leases" in repr(machine)
        list(map(str, things)), machine.to_dict()["gpus"][0]["index"], function(-3)
    """) == (shown, 0, 3)


def test_a_job_goes_on_through_an_upgrade_and_its_later_children_are_capped(
    lab, using, site, release
):
    settings = using(release, lab)
    run = sys.executable, "-m", "gpusession", "run", "--mem", "8G", "--"
    job = lab.process(prefix=run, prelude="import os, subprocess, sys\n", **settings)
    env = job("dict(os.environ)")

    upgrade(site(release))

    assert lab.process(prelude="import os\n", **env)(POOL_LIMIT) == 7 * GiB
    child = lab.process(**env)
    assert child("acquire('4GiB', timeout=0).memory") == 4 * GiB
    assert [len(lease["parts"]) for lease in lab.leases()] == [1]
    child.kill()
    assert job.start("sys.exit(3)").process.wait() == 3
    eventually(lambda: not lab.leases())


def test_a_low_waiter_never_deadlocks_with_the_release(lab, using, release):
    released, today = using(release, lab), using(TODAY, lab)
    holder = lab.holder(**released)
    run = sys.executable, "-m", "gpusession", "run", "--priority", "low", "--"
    low = lab.process(prefix=run, **today)
    eventually(lambda: "waiting for" in low.said)
    waiters = {"first": lab.waiter(**released), "second": lab.waiter(**released)}
    assert service_order(holder, waiters) == ["first", "second"]
    waiters["second"].kill()
    assert low("acquire(0.5).index") == 0
    assert lab.process(**released)("len(status().gpus[0].leases[0].parts)") == 1


def test_a_job_of_the_release_submits_without_its_pin(lab, using, release):
    parent = lab.holder("'2GiB'", **using(release, lab))
    child = child_of(lab, parent, using(TODAY, lab))
    child("os.system(f'{sys.executable} -m gpusession submit --mem 8G env')")
    [id] = [job["id"] for job in lab.history() if job["kind"] == "submit"]
    assert f"CUPY_GPU_MEMORY_LIMIT={7 * GiB}" in lab.command("logs", "-f", id).stdout


@pytest.mark.slow
def test_the_release_sees_parked_room_as_free_and_is_kept_out_of_a_restore(build, using, release):
    lab = build(1, parking=1.0)
    released = using(release, lab)
    [id] = lab.submit("--priority", "low", "--mem", "20G", *(job := Job(lab)).words)
    job.check_runs()
    whole, eager = lab.holder(**released), lab.process(**released)  # It is parked for this one.
    whole("cuda.context(); cuda.alloc(dev.memory - 500 * MiB)")
    assert "ahead of all waiters" in lab.command("resume", id).stderr
    assert eager("len(status().queue)") == 1
    eager.start("""
        while not os.path.exists("stop"):
            try:
                acquire(0.5, timeout=0)
            except gpusession.AcquireTimeoutError:
                continue
            cuda.context(), cuda.alloc(11 * GiB)
    """)
    whole.kill()
    job.check_runs()
    assert (lab.machine.parks, lab.machine.traps, lab.machine.refusals) == (1, 0, 0)


def test_the_release_keeps_no_room_for_a_job_that_is_at_its_limit(build, using, release):
    lab = with_scontrol(build(2), shown("shard:4(IDX:1)"))
    first, second = (with_shards(lab, shards=4, **using(TODAY, lab)) for _ in range(2))
    first("dev = acquire(0.3)")
    second.wait_in_line("acquire(0.5).index")
    other = lab.holder("0.5, devices=[1], timeout=0", **using(release, lab))
    assert other("len(status().gpus[1].leases)") == 2
    first("dev.release()")
    assert second.result() == 1


@pytest.mark.slow
def test_the_release_keeps_no_room_for_a_waiter_that_its_load_holds_back(lab, using, release):
    today = using(TODAY, lab)
    first = lab.holder("'4G+'", uses=2**20, **today)
    first.start("while True: cuda.work(pointer, 98); time.sleep(0.02)")
    eventually(lambda: (lab.leases()[0]["load"] or 0) > 0.7)
    waiter = lab.waiter("'16G+'", **today)
    released = lab.holder("'16GiB', timeout=0", **using(release, lab))
    first.kill()
    released.kill()
    assert waiter.result() == 0


@pytest.mark.slow
def test_the_release_ignores_house_rules_and_is_not_held_up_by_them(build, using, release):
    lab = build(2)
    (policy := lab.folder / "policy.toml").write_text("[[reserve]]\ngpus = [0]")
    lab.env["GPUSESSION_POLICY"] = str(policy)
    today, released = using(TODAY, lab), using(release, lab)
    holder = lab.holder(**today)
    waiters = lab.waiter("devices=0", **today), lab.waiter(**today)
    assert lab.holder("timeout=0", **released)("dev.index") == 0
    assert [lease["ignores_rules"] for lease in lab.leases()] == [True, False]
    holder.kill()
    assert waiters[1].result() == 1


@needs_root
@pytest.mark.slow
def test_the_release_follows_the_users_turns_that_todays_code_has_written(build, using, release):
    lab = build(2)
    today, released = using(TODAY, lab), using(release, lab)
    holders = [lab.user(60001, **today) for _ in range(2)]
    for holder in holders:
        holder("acquire().index")
    greedy = lab.user(60001, **released).wait_in_line("acquire().index")
    newcomer = lab.user(60002, **today).wait_in_line("acquire().index")
    holders[1].kill()
    assert newcomer.result() == 1
    holders[0].kill()
    assert greedy.result() == 0
