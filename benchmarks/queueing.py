"""Hand-over time, and what waiting costs. It runs on the stand-in driver."""

import random
import signal
import statistics
import time
from pathlib import Path

from testbed.lab import eventually
from testbed.standin import Gpu
from testbed.timing import lab_with, report

NOW = "time.monotonic()"  # One clock for every process.


def hand_over(gpus, rounds, by_kill=False):
    """From the call of release(), or the kill, until acquire() returns in the next process."""
    times, chance = [], random.Random(0)
    with lab_with([Gpu()] * gpus) as lab:
        holder, *_ = [lab.holder() for _ in range(gpus)]
        waiter = lab.process()
        for _ in range(rounds):
            waiter.wait_in_line(f"dev = acquire(); {NOW}")
            time.sleep(chance.uniform(0.1, 0.3))
            if by_kill:
                start = time.monotonic()
                holder.signal(signal.SIGKILL)
            else:
                start = holder(f"start = {NOW}; dev.release(); start")
            times.append(waiter.result() - start)
            holder, waiter = waiter, lab.process() if by_kill else holder
    return statistics.median(times) * 1000


def idle_waiters(count=200, seconds=30):
    """Each asks for another size, so that no two can share a decision."""
    with lab_with([Gpu()] * 8) as lab:
        lab.holder("count=8")
        parent = lab.process()
        pids = parent(f"""
            status(); gpusession.Session
            pids = []
            for number in range({count}):
                pids.append(os.fork())
                if pids[-1] == 0:
                    acquire(2**31 + number * 2**20)
                    os._exit(0)
            pids
        """)
        eventually(lambda: len(lab.status()["queue"]) == count)
        time.sleep(count / 10 + 5)  # Each looks once more, since the line grew after it joined.

        def spent():
            files = (Path(f"/proc/{pid}/schedstat") for pid in pids)
            return sum(int(file.read_text().split()[0]) for file in files) / 1e9

        before = spent()
        time.sleep(seconds)
        return 100 * (spent() - before) / seconds


def passing_a_stopped_waiter(rounds=5):
    times = []
    for _ in range(rounds):
        with lab_with([Gpu()]) as lab:
            holder, first, second = lab.holder(), lab.waiter(), lab.waiter()
            time.sleep(random.uniform(0, 2))
            start = time.monotonic()
            first.signal(signal.SIGSTOP)
            holder.kill()
            second.result()
            times.append(time.monotonic() - start)
    return max(times)


def main():
    for gpus in (1, 8):
        report(f"release to next grant, {gpus} GPUs, median", f"{hand_over(gpus, 40):.2f} ms")
    report("kill -9 to next grant, 8 GPUs, median", f"{hand_over(8, 15, by_kill=True):.2f} ms")
    report("200 idle waiters together", f"{idle_waiters():.1f}% of a core")
    report("passing a stopped waiter, worst of 5", f"{passing_a_stopped_waiter():.1f} s")


if __name__ == "__main__":
    main()
