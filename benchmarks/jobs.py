"""The job queue on the stand-in driver, beside task-spooler if `tsp` is installed."""

import contextlib
import itertools
import resource
import shutil
import sqlite3
import statistics
import subprocess
import time

import psutil

from testbed.lab import eventually
from testbed.standin import Gpu
from testbed.timing import lab_with, report

JOBS = 1000


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def memory(processes):
    found = [process.memory_full_info() for process in processes]
    resident, shared_out = (sum(getattr(m, kind) for m in found) / 2**20 for kind in ("rss", "pss"))
    return f"{len(found)} processes, {resident:.0f} MiB resident, {shared_out:.0f} MiB proportional"


def stamping(path):
    """A job that is long enough for the next to stand ready, and notes its start and its end."""
    return f"date +%s.%N >> {path}; sleep 0.2; date +%s.%N >> {path}"


def gap(path):
    times = list(map(float, path.read_text().split()))
    gaps = [start - end for end, start in zip(times[1::2], times[2::2], strict=False)]
    return f"{statistics.median(gaps) * 1000:.1f} ms"


def ours():
    with lab_with([Gpu()]) as lab:
        lab.command("wait", *lab.submit("true"))
        lab.holder()
        lines = "".join(f"python train.py --seed {n}\n" for n in range(JOBS))
        seconds = timed(lambda: lab.submit("--file", "-", stdin=lines))
        report("gpusession: submit 1,000 jobs", f"{seconds:.2f} s")
        eventually(lambda: lab.status()["queue"])
        report("gpusession: 1,000 queued jobs", memory(lab.detached()))
    for name, options in (
        ("for the GPU", ()),
        ("for --max-running", ("--mem", "1G", "--max-running", 1)),
    ):
        with lab_with([Gpu()]) as lab:
            lab.submit(*options, "--file", "-", stdin=f"{stamping(lab.folder / 't')}\n" * 30)
            lab.command("wait")
            report(f"gpusession: end to next start, waiting {name}", gap(lab.folder / "t"))


def task_spooler():
    with lab_with([Gpu()]) as lab:
        env = lab.env | {"TS_SOCKET": str(lab.folder / "tsp"), "TMPDIR": str(lab.folder)}

        def tsp(*words, timeout=None):
            null = subprocess.DEVNULL
            subprocess.run(["tsp", *words], env=env, stdout=null, stderr=null, timeout=timeout)

        for _ in range(30):
            tsp("bash", "-c", stamping(lab.folder / "t"))
        tsp("-w")
        report("task-spooler: end to next start", gap(lab.folder / "t"))
        tsp("sleep", "600")
        start, queued = time.perf_counter(), 0
        with contextlib.suppress(subprocess.TimeoutExpired):  # It blocks once its queue is full.
            for queued in itertools.islice(itertools.count(1), JOBS):
                tsp("python", "train.py", "--seed", str(queued), timeout=3)
                seconds = time.perf_counter() - start
        report(f"task-spooler: submit {queued:,} jobs", f"{seconds:.2f} s")
        processes = [process for process in lab.detached() if process.name() == "tsp"]
        report(f"task-spooler: {queued:,} queued jobs", memory(processes))
        for process in lab.detached():
            with contextlib.suppress(psutil.Error):
                process.kill()


def history():
    """The stored jobs ended a day ago or more, but for the hundred that are shown."""
    for stored in (100_000, 1_000_000):
        with lab_with([Gpu()]) as lab:
            lab.command("wait", *lab.submit("true"))
            with contextlib.closing(sqlite3.connect(lab.state / "jobs.db")) as db, db:
                names = ", ".join(row[1] for row in db.execute("PRAGMA table_info(jobs)") if row[0])
                copies = names.replace("ended", f"ended - (n <= {stored - 100}) * (86400 + n)")
                count = f"SELECT 1 UNION ALL SELECT n + 1 FROM t LIMIT {stored - 1}"
                numbers = f"WITH RECURSIVE t(n) AS ({count})"
                db.execute(f"{numbers} INSERT INTO jobs ({names}) SELECT {copies} FROM jobs, t")
            assert len(lab.history("--since", "12h")) == 100
            times = [timed(lambda: lab.command("history", "--since", "12h")) for _ in range(7)]
            report(f"history --since, {stored:,} jobs stored", f"{statistics.median(times):.2f} s")


def processor_time():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def steering():
    """Each command covers a whole grid, which waits behind a holder of the only GPU."""
    for count in (10_000, 100_000):
        with lab_with([Gpu()]) as lab:
            lab.colleague()
            for command in (
                f"submit --grid seed=1..{count} -- python train.py --seed {{seed}}",
                "edit --batch 1 --mem 8G --next",
                "history --queued",
                "cancel --batch 1",
                "retry --batch 1 --mem 4G",
            ):
                start, used = time.perf_counter(), processor_time()
                lab.command(*command.split()).check_returncode()
                wall, used = time.perf_counter() - start, processor_time() - used
                report(f"{command.split()[0]}, {count:,} jobs", f"{wall:.2f} s, CPU {used:.2f} s")


if __name__ == "__main__":
    ours()
    if shutil.which("tsp"):
        task_spooler()
    history()
    steering()
