"""What `monitor` counts, and how `usage` prints it."""

import csv
import io
import random
import signal
import sys
import time
from collections import Counter

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpusession._os.native import system
from testbed.lab import CONTAINER, eventually, needs_namespaces, needs_root
from testbed.standin import GiB, Gpu, MiB
from tests.parking.conftest import Job
from tests.parking.test_pauses import pause, start

ME = system.user()
#: It has 16 GiB for leases.
CARD = Gpu(memory=17 * GiB + 256 * MiB, display=GiB)


def test_leases_outsiders_and_waiters_are_counted(books):
    books = books(CARD, CARD, context=GiB)
    books.lab.holder("devices=[0]", uses=3 * GiB)
    books.lab.holder("0.5, devices=[1]", uses=GiB)
    books.lab.outsider(1, 3 * GiB)
    books.lab.waiter()
    books.lab.waiter()
    books.once("2h")
    report = books.usage()
    assert report["sampled_hours"] == pytest.approx(2)
    assert report["users"] == [
        {
            "user": ME,
            "gpu_hours": pytest.approx(3),
            "idle_gpu_hours": 0,
            "unleased_gpu_hours": pytest.approx(0.5),
            "memory_used": pytest.approx(6 / 24),
            "waited_hours": pytest.approx(2),
        }
    ]
    assert [gpu["uuid"] for gpu in report["gpus"]] == books.lab.machine.uuids
    assert [gpu["gpu_hours"] for gpu in report["gpus"]] == pytest.approx([2, 1])
    assert [gpu["free_gpu_hours"] for gpu in report["gpus"]] == pytest.approx([0, 0.5])


def test_a_sub_lease_counts_within_its_parent_and_an_overrun_with_its_use(books):
    books = books(CARD, CARD, context=GiB)
    parent = books.lab.holder("0.5, devices=[0]")
    inherited = parent("{k: v for k, v in os.environ.items() if k.startswith(('GPUS', 'CUDA'))}")
    books.lab.holder("0.25", **inherited)
    books.lab.holder("0.25, devices=[1]", uses=7 * GiB)
    books.once("1h")
    gpus = books.usage()["gpus"]
    assert [gpu["gpu_hours"] for gpu in gpus] == pytest.approx([0.5, 0.5])
    assert gpus[1]["memory_used"] == pytest.approx(2)


def test_what_a_released_session_keeps_is_unleased(books):
    books = books(CARD, context=GiB)
    books.lab.holder("0.5", uses=GiB)("dev.release()")
    books.once("1h")
    user = books.users()[ME]
    assert (user["gpu_hours"], user["unleased_gpu_hours"]) == pytest.approx((0, 2 / 16))


@pytest.mark.slow
def test_an_idle_lease_is_counted_as_idle(books):
    books = books(CARD)
    books.lab.holder("0.25", uses=GiB, GPUSESSION_IDLE="0.1s")
    books.lab.holder("0.5", uses=GiB)
    eventually(lambda: books.lab.leases()[0]["idle_seconds"])
    books.once("1h")
    user = books.users()[ME]
    assert (user["gpu_hours"], user["idle_gpu_hours"]) == pytest.approx((0.75, 0.25))


@pytest.mark.slow
def test_a_parked_lease_holds_nothing(books):
    books = books(CARD, parking=0.01)
    code = "from testbed.standin import cuda; import time; cuda.context(); time.sleep(600)"
    [job] = books.lab.submit("--mem", "0.5", "--", sys.executable, "-c", code)
    eventually(lambda: books.lab.machine.processes(0))
    assert books.lab.command("park", job).returncode == 0
    books.once("1h", "--prometheus", books.metrics)
    assert books.usage()["gpus"][0]["free_gpu_hours"] == pytest.approx(1)
    assert f'gpusession_parked_leases{{gpu="0",user="{ME}"' in books.metrics.read_text()


@pytest.mark.slow
def test_a_paused_lease_holds_its_memory_and_the_gpu_has_a_load(books):
    books = books(CARD, parking=0.01)
    start(books.lab, "submit", job := Job(books.lab, "job", 500, "load=98"))
    pause(books.lab, job, load=40)
    books.once("1h", "--prometheus", books.metrics)
    families = text_string_to_metric_families(books.metrics.read_text())
    metrics = {family.name: [sample.value for sample in family.samples] for family in families}
    assert metrics["gpusession_leases"] == [2]
    assert metrics["gpusession_paused_leases"] == [1]
    assert metrics["gpusession_gpu_load_ratio"][0] >= 0.4
    budgets = sum(lease["memory"] for lease in books.lab.leases())
    assert books.users()[ME]["gpu_hours"] == pytest.approx(budgets / (16 * GiB))


@needs_namespaces
def test_in_a_container_what_cannot_be_seen_is_unknown(books):
    books = books(CARD, pids="hidden", context=GiB)
    books.lab.outsider(0, 3 * GiB)
    books.lab.holder("0.25", uses=GiB, prefix=CONTAINER)
    books.once("1h", "--prometheus", books.metrics)
    users = books.users()
    assert users[ME]["gpu_hours"] == pytest.approx(0.25, abs=0.02)
    assert users[ME]["memory_used"] is None
    assert users["(unknown)"]["unleased_gpu_hours"] > 0.2
    assert "gpusession_leased_used_bytes{" + f'gpu="0",user="{ME}"' not in books.metrics.read_text()


def test_the_table_and_the_csv_have_the_figures(books):
    books = books(CARD, context=GiB)
    books.lab.holder("0.5", uses=GiB)
    books.once("3h")
    lines = [
        line.split() for line in books.lab.command("usage", "--since", "4h").stdout.splitlines()
    ]
    assert lines[0][-5:] == ["3.0", "hours", "sampled,", "1.0", "unknown."]
    assert [ME, "1.5", "0", "0", "25%", "0"] in lines
    assert ["0", "1.5", "0", "0", "25%", "1.5", "1.0"] in lines
    [row] = csv.DictReader(io.StringIO(books.lab.command("usage", "--csv").stdout))
    assert list(row) == list(books.users()[ME])
    assert (row["gpu_hours"], row["memory_used"]) == ("1.500000", "0.250000")


def test_it_keeps_no_label_leaves_the_lock_alone_and_opens_no_port(books):
    books = books(1)
    holder = books.lab.holder("0.5, label='secret project'")
    holder("import fcntl; lock = open(os.environ['GPUSESSION_DIR'] + '/lock')")
    holder("fcntl.flock(lock, fcntl.LOCK_EX)")
    holder.signal(signal.SIGSTOP)
    monitor = books.start("0.1", "--prometheus", books.metrics)
    eventually(lambda: books.metrics.exists())
    assert eventually(books.users)[ME]["gpu_hours"] > 0
    assert psutil.Process(monitor.pid).net_connections("all") == []
    assert b"secret" not in books.path.read_bytes() + books.metrics.read_bytes()


@needs_root
@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_a_random_run_agrees_with_the_books_of_the_driver(books, seed):
    """Jobs of three users come, grow and are killed, under two monitors that are killed too."""
    books = books(CARD, CARD, Gpu(memory=40 * GiB + 256 * MiB))
    lab, chance, every = books.lab, random.Random(seed), 600
    capacities = [16 * GiB, 16 * GiB, 40 * GiB]
    monitors = [books.stepped(every), books.stepped(every)]
    budgets, users = {}, {}
    leased, used, unleased, by_gpu = Counter(), Counter(), Counter(), Counter()
    jobs, sampled = [], 0
    began = time.time() - 3 * 86400
    for step in range(1, 61):
        gpu, event = (
            chance.randrange(3),
            chance.choice(["lease", "outsider", "grow", "kill", "kill"]),
        )
        has_room = lab.status()["gpus"][gpu]["available"] > 6 * GiB
        if event in ("lease", "outsider") and has_room:
            uid = chance.choice([60001, 60002, 60003])
            visible = {"CUDA_VISIBLE_DEVICES": lab.machine.uuids[gpu]}
            jobs.append(job := lab.user(uid, **visible))
            users[job.pid] = f"uid {uid}"
            if event == "lease":
                budgets[job.pid] = job(f"acquire('{chance.randint(3, 6)}GiB').memory")
            job(f"cuda.context(); cuda.alloc({chance.randrange(MiB, GiB, MiB)})")
        elif event == "grow" and jobs:
            chance.choice(jobs)(f"cuda.alloc({chance.randint(1, 64) * MiB})")
        elif event == "kill" and len(jobs) > 3:
            jobs.pop(chance.randrange(len(jobs))).kill()
        if chance.random() < 0.1:
            monitors.pop(0).kill()
            monitors.append(books.stepped(every))
        awake = [monitor for monitor in monitors if chance.random() < 0.7]
        for monitor in awake:
            assert monitor.at(began + step * every), monitor.said
        if not awake:
            continue
        sampled += 1
        for index, capacity in enumerate(capacities):
            hours = every / 3600 / capacity
            for pid, nbytes in lab.machine.processes(index).items():
                by_gpu[index] += budgets.get(pid, nbytes) * hours
                leased[users[pid]] += budgets.get(pid, 0) * hours
                (used if pid in budgets else unleased)[users[pid]] += nbytes * hours

    report = books.usage()
    found = {user["user"]: user for user in report["users"]}
    assert 40 < sampled < 60
    assert report["sampled_hours"] == pytest.approx(sampled * every / 3600)
    assert {name: user["gpu_hours"] for name, user in found.items()} == pytest.approx(dict(leased))
    assert {name: user["unleased_gpu_hours"] for name, user in found.items()} == pytest.approx(
        {name: unleased[name] for name in leased}
    )
    assert {name: found[name]["memory_used"] for name in used} == pytest.approx(
        {name: used[name] / leased[name] for name in used}, abs=1e-6
    )
    held = [gpu["gpu_hours"] + gpu["unleased_gpu_hours"] for gpu in report["gpus"]]
    assert held == pytest.approx([by_gpu[index] for index in range(3)])
