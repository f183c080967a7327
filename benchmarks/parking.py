"""What parking costs on one real GPU, and what it gains for a low sweep beside urgent jobs."""

import sys
import threading
import time

from gpusession._parking import driver
from gpusession._parking.parker import QUIET
from testbed.lab import eventually
from testbed.timing import lab_on_first_gpu, report

RUN = sys.executable, "-m", "gpusession", "run"
HOLD = "cuda.context(); pointer = cuda.alloc({} * GiB); cuda.work(pointer); os.getpid()"
#: Seconds of work in each of the sweep's two jobs, and when an urgent job of 2 seconds comes.
SWEEP, ARRIVALS = 30, (10, 26)
WORK = """
import cupy, sys, time
held, x, done = cupy.zeros(2**31, "u1"), cupy.ones((2048, 2048), "f4"), 0
while done < float(sys.argv[1]):  # A step that a park has cut in two counts as a short one.
    start = time.monotonic()
    (x @ x).sum().get()
    done += min(time.monotonic() - start, 0.05)
"""


def timed(action):
    start = time.monotonic()
    action()
    return time.monotonic() - start


def latency(lab, gibibytes):
    job = lab.process(prefix=(*RUN, "--priority", "low", "--"))
    pid, urgent = job(HOLD.format(gibibytes)), lab.process()
    urgent("status()")
    start, outside = time.monotonic(), []

    def watch():
        """The driver is at work from the job's record until the memory has gone."""
        eventually(lambda: [*lab.states().values()][-1] == "parked")
        outside.append(time.monotonic() - start)
        eventually(lambda: lab.status()["gpus"][0]["used"] < 2**28, within=120)
        outside.append(time.monotonic())

    (watcher := threading.Thread(target=watch)).start()
    urgent("dev = acquire()")
    granted = time.monotonic()
    watcher.join()
    urgent("dev.release()")
    back = timed(lambda: job("cuda.work(pointer)")) - QUIET
    bare_out = timed(lambda: [driver.act(step, pid) for step in ("Lock", "Checkpoint")])
    bare_back = timed(lambda: [driver.act(step, pid) for step in ("Restore", "Unlock")])
    job.close()
    own = outside[0] + max(0, granted - outside[1])
    report(
        f"{gibibytes} GiB: request to grant",
        f"{granted - start:.2f} s, {own:.2f} s of it around the move; bare {bare_out:.2f} s",
    )
    report(f"{gibibytes} GiB: back, less the quiet period", f"{back:.2f} s; bare {bare_back:.2f} s")
    eventually(lambda: not lab.leases())


def mixed(lab, policy):
    """Two jobs of a sweep fill the GPU, and each urgent job needs all of it."""

    def submit(seconds, *options):
        return lab.submit(*options, sys.executable, "-c", WORK, seconds)[0]

    def sweep():
        priority = "low" if policy == "parking" else "normal"
        return [submit(SWEEP, "--mem", "0.5", "--priority", priority) for _ in range(2)]

    start, ids, urgent = time.time(), sweep(), []
    for arrival in ARRIVALS:
        time.sleep(max(0, start + arrival - time.time()))
        urgent.append(submit(2))
        if policy == "kill and restart":
            lab.command("cancel", *ids)
            ids = sweep()
    assert lab.command("wait", *ids, *urgent, timeout=300).returncode == 0
    jobs = {job["id"]: job for job in lab.history()}
    waits = [f"{jobs[id]['started'] - jobs[id]['submitted']:.1f}" for id in urgent]
    ends = [max(jobs[id]["ended"] for id in some) - start for some in (ids, ids + urgent)]
    report(
        policy,
        f"urgent jobs waited {' and '.join(waits)} s; the sweep was done after {ends[0]:.0f} s, "
        f"and all work after {ends[1]:.0f} s",
    )


if __name__ == "__main__":
    with lab_on_first_gpu() as lab:
        for gibibytes in (1, 10, 30):
            latency(lab, gibibytes)
        lab.run("-c", WORK, 0.1)  # CuPy compiles its kernels once.
        for policy in ("parking", "first come, first served", "kill and restart"):
            mixed(lab, policy)
