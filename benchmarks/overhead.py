"""What gpusession itself costs, on 8 stand-in GPUs and on the real driver if there is one."""

from testbed.standin import Gpu
from testbed.timing import BASELINE, CLAIM, cold, lab_with, report

WARM = """
import pynvml, statistics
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

def warm():
    times = []
    for _ in range(300):
        before, start = in_nvml, time.perf_counter()
        acquire("1GiB").release()
        times.append(time.perf_counter() - start - (in_nvml - before))
    return statistics.median(times) * 1000
"""
HOLD = """
status(); gpusession.Session
for _ in range({}):
    if os.fork() == 0:
        acquire("1GiB")
        time.sleep(600)
"""
MEMORY = """
def resident():
    fields = dict(line.split(":") for line in open("/proc/self/status"))
    return int(fields["VmRSS"].split()[0]) / 1024, int(fields["RssAnon"].split()[0]) / 1024
before = resident()
{}
print(*(after - start for after, start in zip(resident(), before)))
"""


def start_up(lab, driver):
    times = cold(lab, {"import": "import gpusession", "baseline": BASELINE, "claim": CLAIM})
    report(f"{driver}: import gpusession", f"{times['import']:.1f} ms")
    ratio = times["claim"] / times["baseline"]
    compared = f"{times['claim']:.0f} ms against {times['baseline']:.0f} ms: {ratio:.2f}x"
    report(f"{driver}: cold import and claim, against pynvml and filelock", compared)
    for name, code in (("gpusession", CLAIM), ("pynvml and filelock", BASELINE)):
        resident, private = map(float, lab.run("-c", MEMORY.format(code)).stdout.split())
        report(f"{driver}: memory added by {name}", f"{resident:.1f} MiB ({private:.1f} private)")


def build_check(lab):
    """What is done once for each framework, for those that are installed here."""
    times = lab.process()("""
        import importlib.util
        from gpusession._boot import _gpusession_builds as builds
        times = {}
        for name in filter(importlib.util.find_spec, builds.TITLES):
            site = os.path.dirname(os.path.dirname(importlib.util.find_spec(name).origin))
            builds.read(name, site), sys.modules["re"].purge()  # From the disk's cache.
            start = time.perf_counter()
            build = builds.read(name, site)
            [builds.judge(build, "card", (8, 6), (13, 0)) for _ in range(8)]
            times[name] = (time.perf_counter() - start) * 1000
        times
    """)
    for name, milliseconds in times.items():
        report(f"the check of {name}'s build against 8 cards", f"{milliseconds:.1f} ms")


def watcher(lab, driver):
    job = lab.holder("0.1", uses=2**20)
    spent = job("time.sleep(1); t = time.process_time(); time.sleep(10); time.process_time() - t")
    report(f"{driver}: the watcher", f"{spent * 10:.2f}% of a core")
    job.kill()


def warm_claims(lab):
    job, times, held = lab.process(), {}, 0
    job(WARM)
    for leases in (0, 20, 200):
        lab.process()(HOLD.format(leases - held))
        while (held := len(lab.leases())) < leases:
            pass
        times[leases] = job("warm()")
        report(f"stand-in: warm claim and release, {leases} leases", f"{times[leases]:.2f} ms")
    report("stand-in: at 200 leases against 20", f"{times[200] / times[20]:.1f}x")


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
    report("stand-in: 1,000 submits of one 100 MiB array", cost)
    job.kill()
    holder.kill()


def real_driver(lab):
    before = lab.status()["gpus"][0]["used"]
    holder = lab.holder("0.1")
    report("real: GPU memory taken by a claim", f"{lab.status()['gpus'][0]['used'] - before} B")
    holder.kill()
    start_up(lab, "real")
    watcher(lab, "real")


if __name__ == "__main__":
    with lab_with([Gpu(80 * 2**30)] * 8) as lab:
        start_up(lab, "stand-in")
        watcher(lab, "stand-in")
        build_check(lab)
        large_argument(lab)
        warm_claims(lab)
    with lab_with(None) as lab:
        if lab.command("status").returncode == 0:
            real_driver(lab)
