"""What parking costs on one real GPU, and what it gains for a low sweep beside urgent jobs.

With the argument ``notebook``, it measures only how soon a notebook gives way.
"""

import sys
import threading
import time

from gpusession._parking import driver
from gpusession._parking.parker import QUIET
from testbed.lab import eventually
from testbed.timing import (
    RELEASES,
    TODAY,
    compare,
    installed_versions,
    lab_on_first_gpu,
    print_heading,
    report,
)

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
#: The cache is in blocks of its own, as a training step's activations leave it.
NOTEBOOK = """
import gpusession, torch
GiB = 2**30
dev = gpusession.acquire("16GiB", park_after="0.2s")
kept = torch.ones(2 * GiB, dtype=torch.uint8, device="cuda")
dropped = [torch.ones(GiB, dtype=torch.uint8, device="cuda") for _ in range(10)]
del dropped
torch.cuda.synchronize()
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


def time_to_give_way(lab):
    """The seconds from a request for the whole GPU to its grant, beside an unused notebook."""
    notebook, urgent = lab.process(), lab.process()
    notebook("from IPython import InteractiveShell; shell = InteractiveShell.instance()")
    notebook(f"shell.run_cell({NOTEBOOK!r}).raise_error()")
    urgent("status()")
    time.sleep(3)  # Its last work on the GPU has to be in the past.
    seconds = timed(lambda: urgent("dev = acquire(timeout=60)"))
    urgent("dev.release()")
    assert notebook("shell.run_cell('int(kept.min())').result") == 1
    return seconds


def measure_notebook():
    with installed_versions() as sites:
        seconds = {}
        for name in (RELEASES[1], TODAY):  # The first release cannot park.
            if name in sites:
                with lab_on_first_gpu(sites[name]) as lab:
                    seconds[name] = time_to_give_way(lab)
    print_heading("A notebook with 2 GiB of tensors and 10 GiB cached", seconds)
    compare("request to grant, s", seconds)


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


def measure_jobs():
    with lab_on_first_gpu() as lab:
        for gibibytes in (1, 10, 30):
            latency(lab, gibibytes)
        lab.run("-c", WORK, 0.1)  # CuPy compiles its kernels once.
        for policy in ("parking", "first come, first served", "kill and restart"):
            mixed(lab, policy)


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["notebook"]):
        sys.exit("usage: parking.py [notebook]")
    measure_notebook()
    if not sys.argv[1:]:
        measure_jobs()
