"""Hand-over time, what waiting costs, and how fast a crowd is served, on the stand-in driver.

Today's code and the releases are measured in turns or at once, and are printed side by side.
"""

import contextlib
import json
import random
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from testbed import soak
from testbed.lab import eventually
from testbed.standin import Gpu
from testbed.timing import (
    compare,
    installed_versions,
    lab_with,
    labs_with,
    medians,
    print_heading,
    take_turns,
)

NOW = "time.monotonic()"  # One clock for every process.
#: Each asks for another size, so that no two can share a decision.
WAITERS = """
status(); gpusession.Session
pids = []
for number in range({}):
    pids.append(os.fork())
    if pids[-1] == 0:
        acquire(2**31 + number * 2**20)
        os._exit(0)
pids
"""


class HandOver:
    """A machine whose GPUs are all held, and on which one of them goes from process to process."""

    def __init__(self, lab, gpus):
        self._lab, self._chance = lab, random.Random(0)
        self._holder, *_ = [lab.holder() for _ in range(gpus)]
        self._waiter = lab.process()

    def by_release(self):
        """The milliseconds from the call of release() until acquire() returns in the waiter."""
        self._join_line()
        start = self._holder(f"start = {NOW}; dev.release(); start")
        granted = self._waiter.result()
        self._holder, self._waiter = self._waiter, self._holder
        return (granted - start) * 1000

    def by_kill(self):
        """The milliseconds from the holder's kill until acquire() returns in the waiter."""
        self._join_line()
        start = time.monotonic()
        self._holder.signal(signal.SIGKILL)
        granted = self._waiter.result()
        self._holder, self._waiter = self._waiter, self._lab.process()
        self._waiter("pass")  # Its start must not fall into another version's turn.
        return (granted - start) * 1000

    def _join_line(self):
        self._waiter.wait_in_line(f"dev = acquire(); {NOW}")
        time.sleep(self._chance.uniform(0.1, 0.3))


def hand_over(sites, gpus, how, rounds):
    with labs_with([Gpu()] * gpus, sites) as labs:
        measures = {name: partial(how, HandOver(lab, gpus)) for name, lab in labs.items()}
        return medians(take_turns(measures, rounds))


def idle_waiters(sites, count=200, seconds=15):
    """The percentage of a core that all the waiters of one version use together."""
    with labs_with([Gpu()] * 8, sites) as labs:
        pids = {}
        for name, lab in labs.items():
            lab.holder("count=8")
            pids[name] = lab.process()(WAITERS.format(count))
            eventually(lambda lab=lab: len(lab.status()["queue"]) == count, within=120)
        time.sleep(count / 10 + 5)  # Each looks once more, since the line grew after it joined.
        before = {name: cpu_seconds(pids[name]) for name in labs}
        time.sleep(seconds)
        return {name: 100 * (cpu_seconds(pids[name]) - before[name]) / seconds for name in labs}


def cpu_seconds(pids):
    """psutil counts in steps of 10 ms, which is more than one waiter uses."""
    files = (Path(f"/proc/{pid}/schedstat") for pid in pids)
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def passing_a_stopped_waiter(sites, rounds=5):
    """The longest time of each version. The rounds only sleep, so they all run at once."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(rounds * len(sites)) as pool:
        lines = []
        for _ in range(rounds):
            for name, lab in stack.enter_context(labs_with([Gpu()], sites)).items():
                lines.append((name, lab.holder(), lab.waiter(), lab.waiter()))
        futures = {name: [] for name in sites}
        for name, *processes in lines:
            futures[name].append(pool.submit(time_to_pass, *processes))
        return {name: max(future.result() for future in futures[name]) for name in sites}


def time_to_pass(holder, first, second):
    time.sleep(random.uniform(0, 2))
    start = time.monotonic()
    first.signal(signal.SIGSTOP)
    holder.kill()
    second.result()
    return time.monotonic() - start


def grants_a_minute(site, processes=300, seconds=10):
    """The soak's crowd with its kills, but with no low jobs, which the first release lacks."""
    with lab_with([Gpu()] * soak.GPUS, site, context=soak.CONTEXT, linger=0.05) as lab:
        lab.folder.chmod(0o777)  # As root, its processes become other users.
        options = "--processes", processes, "--seconds", seconds, "--warm-up", 5
        done = lab.run(soak.__file__, "--launch", *options, cwd=lab.folder)
        counts = json.loads(done.stdout)
        assert not counts["errors"], done.stderr
        assert not lab.machine.refusals, "a GPU was over-admitted"
        return counts["grants_a_minute"]


def crowd(sites, rounds=2):
    results = take_turns({name: partial(grants_a_minute, sites[name]) for name in sites}, rounds)
    return {name: statistics.mean(found) for name, found in results.items()}


def main(sites):
    print_heading("On the stand-in driver", sites)
    compare("release to next grant, 1 GPU, ms", hand_over(sites, 1, HandOver.by_release, 11))
    compare("release to next grant, 8 GPUs, ms", hand_over(sites, 8, HandOver.by_release, 31))
    compare("kill -9 to next grant, 8 GPUs, ms", hand_over(sites, 8, HandOver.by_kill, 9))
    compare("200 idle waiters together, % of a core", idle_waiters(sites), digits=1)
    compare("passing a stopped waiter, worst of 5, s", passing_a_stopped_waiter(sites), digits=1)
    compare("grants a minute with 300 processes (more is better)", crowd(sites), digits=0)


if __name__ == "__main__":
    with installed_versions() as sites:
        main(sites)
