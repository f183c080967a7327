"""What gpusession itself costs, on 8 stand-in GPUs and on the real driver if there is one.

Today's code and the releases are measured in turns, and are printed side by side.
"""

import statistics
import time
from functools import partial
from itertools import chain

from testbed.lab import eventually
from testbed.standin import Gpu
from testbed.timing import (
    BASELINE,
    CLAIM,
    TODAY,
    cold,
    cold_time,
    compare,
    installed_versions,
    lab_with,
    labs_with,
    medians,
    print_heading,
    report,
    take_turns,
)

GPUS = [Gpu(80 * 2**30)] * 8
POLICY = """
[limit]
gpus = 2
[[reserve]]
gpus = [3]
users = ["USER2"]
end = 2127-01-28
"""
WARM = """
import pynvml
in_nvml = 0.0
def timed(query):
    def call(*arguments):
        global in_nvml
        start = time.perf_counter()
        try:
            return query(*arguments)
        finally:
            in_nvml += time.perf_counter() - start
    return call
for name in dir(pynvml):
    if name.startswith(("nvmlDeviceGet", "nvmlSystemGet")):
        setattr(pynvml, name, timed(getattr(pynvml, name)))

def clock():
    return (time.perf_counter() - in_nvml) * 1000

def warm(claims):
    times = []
    for _ in range(claims):
        start = clock()
        session = acquire("1GiB")
        granted = clock()
        session.release()
        times.append((granted - start, clock() - start))
    return times
"""
#: The parent has a session first, so that its children need not import anything.
HOLD = """
with acquire("1GiB"):
    time.sleep(1.1)
for _ in range({}):
    if os.fork() == 0:
        acquire("1GiB")
        time.sleep(600)
"""
MEMORY = """
def resident():
    fields = dict(line.split(":") for line in open("/proc/self/status"))
    return int(fields["VmRSS"].split()[0]) / 1024
before = resident()
{}
print(resident() - before)
"""
MODULES = f"""
import sys
{CLAIM}
print(sum(name.startswith("gpusession") for name in sys.modules))
"""


def printed_by(lab, code):
    return float(lab.run("-c", code, cwd=lab.folder).stdout)


def start_up(labs, rounds=41):
    imports = {name: partial(cold_time, lab, "import gpusession") for name, lab in labs.items()}
    compare("import gpusession, ms", medians(take_turns(imports, 11)))

    claims = {name: partial(cold_time, lab, CLAIM) for name, lab in labs.items()}
    claims["baseline"] = partial(cold_time, labs[TODAY], BASELINE)
    times = take_turns(claims, rounds)
    baseline = times.pop("baseline")
    compare("cold import and claim, ms", medians(times), digits=1)
    # Each time is divided by the baseline's of the same round, as the machine's speed drifts.
    ratios = {
        name: [ours / theirs for ours, theirs in zip(found, baseline, strict=True)]
        for name, found in times.items()
    }
    against = f"the baseline's {statistics.median(baseline):.1f} ms"
    compare(f"the same, as a multiple of {against}", medians(ratios))
    modules = {name: printed_by(lab, MODULES) for name, lab in labs.items()}
    compare("modules of gpusession that it loads", modules, digits=0)

    memory = {name: printed_by(lab, MEMORY.format(CLAIM)) for name, lab in labs.items()}
    baseline_memory = printed_by(labs[TODAY], MEMORY.format(BASELINE))
    compare(f"host memory added, MiB (the baseline adds {baseline_memory:.1f})", memory, digits=1)


def watcher(labs):
    """The CPU time of the thread that watches a lease, in all versions at once."""
    jobs = {name: lab.holder("0.1", uses=2**20) for name, lab in labs.items()}
    for job in jobs.values():
        job.start("time.sleep(2); t = time.process_time(); time.sleep(10); time.process_time() - t")
    compare("the watcher, % of a core", {name: job.result() * 10 for name, job in jobs.items()})
    for job in jobs.values():
        job.kill()


def warm_claims(labs, rounds=6):
    """Each version claims beside holders of its own version, which all run throughout.

    The time in NVML does not count. A turn is 100 claims in a row, of which the first 20 in each
    second are written to the history at their release.
    """
    jobs, held = {name: lab.process() for name, lab in labs.items()}, 0
    for job in jobs.values():
        job(WARM)
    for leases in (0, 20, 200):
        parents = [lab.process().start(HOLD.format(leases - held)) for lab in labs.values()]
        for parent in parents:
            parent.result()
        for lab in labs.values():
            eventually(lambda lab=lab, leases=leases: len(lab.leases()) == leases, within=120)
        held = leases
        time.sleep(1 + leases / 50)  # Each new holder enters its session in the history.
        turns = take_turns({name: partial(job, "warm(100)") for name, job in jobs.items()}, rounds)
        pairs = {name: list(chain(*found)) for name, found in turns.items()}
        claims = {name: [claim for claim, _ in found] for name, found in pairs.items()}
        cycles = {name: [cycle for _, cycle in found] for name, found in pairs.items()}
        compare(f"warm claim beside {leases} leases, ms", medians(claims))
        compare("the same with its release, ms", medians(cycles))


def build_check(lab):
    """What is done once for each framework, for those that are installed here."""
    times = lab.process()("""
        import importlib.util
        from gpusession._boot import _gpusession_builds as builds
        times = {}
        for name in filter(importlib.util.find_spec, builds.TITLES):
            site = os.path.dirname(os.path.dirname(importlib.util.find_spec(name).origin))
            builds.read(name, site)  # This fills the disk's cache.
            sys.modules["re"].purge()
            start = time.perf_counter()
            build = builds.read(name, site)
            for _ in range(8):
                builds.judge(build, "card", (8, 6), (13, 0))
            times[name] = (time.perf_counter() - start) * 1000
        times
    """)
    for name, milliseconds in times.items():
        report(f"the check of {name}'s build against 8 cards", f"{milliseconds:.1f} ms")


def large_argument(lab):
    """A thousand tasks that all wait, each with the same array and a number of its own."""
    holder, job = lab.holder("count=8"), lab.process()
    added, seconds = job("""
        import numpy, psutil
        data, pool = numpy.random.rand(100 * 2**17), gpusession.Executor()
        before, start = psutil.Process().memory_info().rss, time.perf_counter()
        futures = [pool.submit(print, seed, data) for seed in range(1000)]
        psutil.Process().memory_info().rss - before, time.perf_counter() - start
    """)
    cost = f"{added / 2**20:.0f} MiB in all, {seconds:.1f} ms each"
    report("1,000 submits of one 100 MiB array", cost)
    job.kill()
    holder.kill()


def on_the_stand_in(sites):
    print_heading("On the stand-in driver", sites)
    with labs_with(GPUS, sites) as labs:
        start_up(labs)
        watcher(labs)
        warm_claims(labs)
    print("\nToday's code alone")
    with lab_with(GPUS, sites[TODAY]) as lab:
        build_check(lab)
        large_argument(lab)


def on_the_real_driver(sites):
    with labs_with(None, sites) as labs:
        lab = labs[TODAY]
        if lab.command("status").returncode != 0:
            return
        print_heading("On the real driver", sites)
        start_up(labs)
        watcher(labs)
        before = lab.status()["gpus"][0]["used"]
        lab.holder("0.1")
        report("GPU memory taken by a claim", f"{lab.status()['gpus'][0]['used'] - before} B")


def measure_policy():
    """What a file of house rules adds to a cold claim."""
    with lab_with(GPUS) as lab:
        (policy := lab.folder / "policy.toml").write_text(POLICY)
        with_policy = f"import os; os.environ['GPUSESSION_POLICY'] = {str(policy)!r}; {CLAIM}"
        times = cold(lab, {"without": CLAIM, "with": with_policy})
    report("A policy file adds to a cold claim, ms", f"{times['with'] - times['without']:.1f}")


if __name__ == "__main__":
    with installed_versions() as sites:
        on_the_stand_in(sites)
        measure_policy()
        on_the_real_driver(sites)
