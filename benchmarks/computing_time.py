"""How jobs slow each other on one real GPU, beside release 46dd17f.

python benchmarks/computing_time.py [PART ...]

The parts are low, colleague, step, and the sweeps heavy, small and short. The heavy sweep takes
about 10 minutes, colleague 4, and each of the others 3 or less.
"""

import contextlib
import functools
import statistics
import sys
import time
from pathlib import Path

from testbed.lab import eventually
from testbed.timing import RELEASES, TODAY, installed_versions, lab_on_first_gpu, report

LOADS = sys.executable, str(Path(__file__).absolute().with_name("loads.py"))
RUN = sys.executable, "-m", "gpusession", "run"
#: The kind and the steps of each sweep's jobs. Alone, they take about 20, 11 and 9 seconds.
SWEEPS = {"heavy": ("heavy", 700), "small": ("small", 8000), "short": ("heavy", 130)}
#: The values of --max-running that "auto" is compared with. The release starts all ten at once.
BY_HAND = {"heavy": (3,), "small": (5, 10), "short": (5, 10)}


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
            settings["USER"] = name  # Without it, PyTorch looks that id up, and fails.
        self._process = lab.process(prefix=command, **settings)

    def wait_until_ready(self):
        eventually(lambda: self._path.exists() or self._process.done(), within=90)
        assert self._path.exists(), self._process.said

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


def submit_ten(lab, name, *options):
    kind, steps = SWEEPS[name]
    lines = f"{' '.join(LOADS)} {kind} {steps}\n" * 10
    return lab.submit("--label", name, *options, "--file", "-", stdin=lines)


def run_once(lab, version, name):
    start = time.time()
    done = lab.command("run", "--mem", "6G", "--label", name, *LOADS, *SWEEPS[name])
    assert done.returncode == 0, done.stderr
    report(
        f"{version}: one {name} job alone",
        f"{time.time() - start:.1f} s, of which its steps took {float(done.stdout):.1f} s",
    )


def beside_a_sweep(lab, version):
    colleague = Job(lab, "colleague", "heavy", user=4242)
    colleague.wait_until_ready()
    alone = colleague.speed_alone()
    for history in ("no history", "a history"):
        with colleague.working() as start:
            time.sleep(3)
            ids = submit_ten(lab, "heavy", "--mem", "auto")
            # The whole sweep takes minutes. Its first jobs show how it is packed.
            time.sleep(45)
            shares = [colleague.speed(start + n, start + n + 5) / alone for n in range(3, 48, 5)]
            started = sum(job["id"] in ids and bool(job["started"]) for job in lab.history())
            lab.command("cancel", "--all")
        report(
            f"{version}: a colleague beside a sweep with {history}",
            f"{statistics.mean(shares):.0%} of its speed, and {min(shares):.0%} in its worst 5 s; "
            f"{started} of the sweep's jobs had started",
        )
        if history == "no history":
            run_once(lab, version, "heavy")


def sweep_each_way(name, lab, version):
    run_once(lab, version, name)
    ways = {"auto": ("--mem", "auto")}
    if version == TODAY:
        ways |= {f"{n} at a time": ("--mem", "6G", "--max-running", n) for n in BY_HAND[name]}
    for way, options in ways.items():
        start = time.time()
        ids = submit_ten(lab, name, *options)
        assert lab.command("wait", timeout=900).returncode == 0
        ends = [job["ended"] - start for job in lab.history() if job["id"] in ids]
        report(
            f"{version}: ten {name} jobs, {way}",
            f"the first ended after {min(ends):.1f} s, the last after {max(ends):.1f} s",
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
    **{name: [functools.partial(sweep_each_way, name)] for name in SWEEPS},
    "step": [cost_of_a_step],
}

if __name__ == "__main__":
    with installed_versions() as sites:
        for measure in (m for part in sys.argv[1:] or PARTS for m in PARTS[part]):
            for version in (TODAY, RELEASES[1]):
                if version in sites:
                    with lab_on_first_gpu(sites[version]) as lab:
                        measure(lab, version)
