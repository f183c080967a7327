"""How jobs slow each other on one real GPU, beside release 46dd17f.

python benchmarks/computing_time.py [PART ...]

The parts are low, colleague, sweeps and step. They take about 2, 7, 15 and 1 minutes.
"""

import contextlib
import statistics
import sys
import time
from pathlib import Path

from testbed.lab import eventually
from testbed.timing import RELEASES, TODAY, installed_versions, lab_on_first_gpu, report

LOADS = sys.executable, str(Path(__file__).absolute().with_name("loads.py"))
RUN = sys.executable, "-m", "gpusession", "run"
#: The kind and the steps of each sweep's jobs. Alone, they take about 20, 10 and 9 seconds.
SWEEPS = {"heavy": ("heavy", 700), "small": ("small", 8000), "short heavy": ("heavy", 130)}


class Job:
    """A job under `run` that works on demand."""

    def __init__(self, lab, name, kind, *options, user=None):
        self._path = lab.folder / name
        self._go = lab.folder / f"{name}.go"
        settings = {"GPUSESSION_STATE": str(lab.folder / f"{name}.state")}
        command = *RUN, "--mem", "6G", *options, "--", *LOADS, kind, "0", self._path
        if user is not None:  # Only the ledger's record has to name another user.
            (site := lab.folder / "other-user").mkdir(exist_ok=True)
            (site / "sitecustomize.py").write_text(f"import os; os.getuid = lambda: {user}")
            settings["PYTHONPATH"] = f"{site}:{lab.env['PYTHONPATH']}"
        self._process = lab.process(prefix=command, **settings)

    def wait_until_ready(self):
        eventually(self._path.exists, within=90)

    @contextlib.contextmanager
    def working(self):
        self._go.touch()
        yield time.time()
        self._go.unlink()

    def speed(self, start, end):
        times = map(float, self._path.read_text().split())
        return sum(start <= moment < end for moment in times) / (end - start)

    def speed_alone(self):
        with self.working() as start:
            time.sleep(5)
        return self.speed(start + 1, start + 5)


def beside_a_low_job(lab, version):
    normal = {kind: Job(lab, kind, kind) for kind in ("heavy", "light")}
    low = Job(lab, "low", "heavy", "--priority", "low")
    for job in (*normal.values(), low):
        job.wait_until_ready()
    alone = {kind: job.speed_alone() for kind, job in normal.items()}
    time.sleep(2)
    low_alone = low.speed_alone()
    with low.working():
        for kind, job in normal.items():
            with job.working() as start:
                time.sleep(9)
            first, later = job.speed(start, start + 3), job.speed(start + 3, start + 9)
            first, later = first / alone[kind], later / alone[kind]
            report(
                f"{version}: {kind} beside a heavy low job",
                f"{later:.0%} of its speed, and {first:.0%} in the first 3 s",
            )
            gap = time.time()
            if kind == "heavy":
                time.sleep(20)
                share = low.speed(gap, gap + 20) / low_alone
                report(f"{version}: the low job in a gap of 20 s", f"{share:.0%} of its speed")


def two_light_jobs(lab, version):
    normal, low = Job(lab, "normal", "small"), Job(lab, "low", "small", "--priority", "low")
    for job in (normal, low):
        job.wait_until_ready()
    alone = low.speed_alone()
    with low.working(), normal.working() as start:
        time.sleep(10)
    share = low.speed(start + 6, start + 10) / alone
    report(f"{version}: a small low job beside a small job", f"{share:.0%} of its speed")


def sweep(lab, name, *options):
    """Returns the Unix times of its start, its first result and its end."""
    kind, steps = SWEEPS[name]
    start, line = time.time(), f"{' '.join(LOADS)} {kind} {steps}\n"
    ids = lab.submit("--label", name, *options, "--file", "-", stdin=line * 10)
    assert lab.command("wait", timeout=900).returncode == 0
    ends = [job["ended"] for job in lab.history() if job["id"] in ids]
    return start, min(ends), max(ends)


def run_once(lab, name):
    assert lab.command("run", "--label", name, *LOADS, *SWEEPS[name]).returncode == 0


def beside_a_sweep(lab, version):
    colleague = Job(lab, "colleague", "heavy", user=4242)
    colleague.wait_until_ready()
    alone = colleague.speed_alone()
    for history in ("no history", "a history"):
        with colleague.working() as start:
            time.sleep(3)
            line = f"{' '.join(LOADS)} heavy 700\n"
            lab.submit("--label", "heavy", "--mem", "auto", "--file", "-", stdin=line * 10)
            # The whole sweep takes minutes. Its first jobs show how it is packed.
            time.sleep(75)
            share = colleague.speed(start + 3, time.time()) / alone
            lab.command("cancel", "--all")
        report(f"{version}: a colleague beside a sweep with {history}", f"{share:.0%} of its speed")
        if history == "no history":
            run_once(lab, "heavy")


def sweeps(lab, version):
    for name in SWEEPS:
        run_once(lab, name)
        ways = {"auto": ("--mem", "auto")}
        if version == TODAY:
            by_hand = (2, 10) if name == "heavy" else (5, 10)
            ways |= {f"{n} at a time": ("--mem", "6G", "--max-running", n) for n in by_hand}
        for way, options in ways.items():
            start, first, last = sweep(lab, name, *options)
            report(
                f"{version}: ten {name} jobs, {way}",
                f"the first ended after {first - start:.0f} s, the last after {last - start:.0f} s",
            )


def cost_of_a_step(lab, version):
    job = lab.process()
    job(f"sys.path.append({str(Path(LOADS[1]).parent)!r}); dev = acquire('6GiB'); import loads")
    job("""
        from gpusession._claim.process import PROCESS
        def seconds_a_step(step):
            start, count = time.perf_counter(), 0
            while time.perf_counter() < start + 2:
                step()
                count += 1
            return (time.perf_counter() - start) / count
    """)
    for kind in ("heavy", "small"):
        job(f"step = loads.make_step({kind!r}); seconds_a_step(step)")
        ratios = []
        for _ in range(5):
            # A released session is still looked after, so only stopping the thread removes it all.
            without = job("PROCESS._upkeep.stop(); seconds_a_step(step)")
            ratios.append(job("PROCESS._upkeep.start(); seconds_a_step(step)") / without)
        report(f"{version}: a {kind} step with a session", f"{statistics.median(ratios):.3f}x")


PARTS = {
    "low": [beside_a_low_job, two_light_jobs],
    "colleague": [beside_a_sweep],
    "sweeps": [sweeps],
    "step": [cost_of_a_step],
}

if __name__ == "__main__":
    with installed_versions() as sites:
        for measure in (m for part in sys.argv[1:] or PARTS for m in PARTS[part]):
            for version in (TODAY, RELEASES[1]):
                if version in sites:
                    with lab_on_first_gpu(sites[version]) as lab:
                        measure(lab, version)
