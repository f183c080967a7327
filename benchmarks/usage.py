"""What the monitor costs, and the size of a year's file and the time to report on it."""

import resource
import statistics
import subprocess
import sys
import time
from unittest import mock

import psutil

from gpusession._usage import periods
from gpusession._usage.file import UsageFile
from testbed import lab_history
from testbed.lab import eventually
from testbed.lab_history import DAY, HOUR
from testbed.standin import GiB, Gpu
from testbed.timing import lab_with, report

GPUS, USERS = lab_history.gpu_names(8), lab_history.user_names(30)
DEFAULT_INTERVAL = 60


def write_year(file, make_samples):
    """Old samples go straight into days and hours, which gives the same rows in less time."""
    now = int(time.time())
    today = now // DAY * DAY
    stages = [
        (today - 365 * DAY, today - 43 * DAY, DAY),
        (today - 43 * DAY, today - 2 * DAY, HOUR),
        (today - 2 * DAY, now, periods.SLOT),
    ]
    for since, until, every in stages:
        with mock.patch.object(periods, "SLOT", every):
            lab_history.write(file, make_samples(GPUS, USERS, since, until, every), every)


def timed(lab, *arguments, rounds=7):
    """The medians of a whole command's wall time and CPU time."""
    walls, cpus = [], []
    for _ in range(rounds):
        start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        done = lab.command(*arguments)
        walls.append(time.perf_counter() - start)
        assert done.returncode == 0, done.stderr
        cpus.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2]))
    return f"{statistics.median(walls):.2f} s, of which CPU {statistics.median(cpus):.2f} s"


def year(lab, name, make_samples):
    path = lab.folder / f"{name}.db"
    lab.env["GPUSESSION_USAGE"] = str(path)
    write_year(UsageFile(path), make_samples)
    report(f"{name} year: the file", f"{path.stat().st_size / 1e6:.1f} MB")
    report(f"{name} year: usage", timed(lab, "usage", "--since", "365d"))
    page = "usage", "--html", lab.folder / "usage.html"
    report(f"{name} year: usage --html, the last month", timed(lab, *page, rounds=3))


def growth(lab):
    """Merging leaves pages partly empty, so this takes no short cut. After 41 days it is linear."""
    file, sizes = UsageFile(lab.folder / "growth.db"), {}
    first = int(time.time()) // DAY * DAY - 64 * DAY
    for day in range(1, 65):
        stretch = first + (day - 1) * DAY, first + day * DAY
        lab_history.write(file, lab_history.crowded_samples(GPUS, USERS, *stretch, 1800), 1800)
        sizes[day] = file.path.stat().st_size / 1e6
    a_year = sizes[64] + (365 - 64) * (sizes[64] - sizes[44]) / 20
    report("worst case with every merge: 64 days, a year", f"{sizes[64]:.1f}, {a_year:.1f} MB")


def monitor(lab):
    """It writes to the last year's file, beside 32 leases and 8 processes that have none."""
    for index in range(len(GPUS)):
        lab.outsider(index, GiB)
        for _ in range(4):
            lab.holder(f"0.2, devices=[{index}]", uses=GiB)
    metrics = lab.folder / "gpusession.prom"
    command = [
        sys.executable,
        "-m",
        "gpusession",
        "monitor",
        "--every",
        "1",
        "--prometheus",
        metrics,
    ]
    with subprocess.Popen(command, env=lab.env) as running:
        process = psutil.Process(running.pid)
        eventually(metrics.exists)
        time.sleep(2)
        start, before = time.perf_counter(), sum(process.cpu_times()[:2])
        time.sleep(30)
        share = (sum(process.cpu_times()[:2]) - before) / (time.perf_counter() - start)
        report("monitor: CPU for one sample", f"{share * 1000:.1f} ms")
        report(
            "monitor: share of a core at the default interval", f"{share / DEFAULT_INTERVAL:.3%}"
        )
        report("monitor: resident memory", f"{process.memory_info().rss / 2**20:.0f} MiB")
        running.terminate()
    # Each of these begins a period, and so also pays for a look at what is to be thinned.
    report("monitor --once", timed(lab, "monitor", "--once", "--every", "0.01"))


if __name__ == "__main__":
    with lab_with([Gpu()] * len(GPUS)) as lab:
        year(lab, "busy", lab_history.lab_samples)
        year(lab, "worst", lab_history.crowded_samples)
        growth(lab)
        monitor(lab)
