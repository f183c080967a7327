"""Eight small trainings on one real GPU, from the first start to the last exit."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from testbed.timing import lab_on_first_gpu, report

HERE = Path(__file__).resolve().parent
IMPORT = f"sys.path.append({str(HERE)!r}); import training\n"
#: A released process keeps its caps and its upkeep thread. This takes both away.
TURN_OFF = """
from gpusession._claim.process import PROCESS, Phase, State
PROCESS.state.lease.end(), PROCESS.enter(State(Phase.FREE)), PROCESS.pin.caps.enforce(None)
"""
SWEEP = """
start = time.monotonic()
with gpusession.Executor(mem=0.1, mps={}) as pool:
    assert all(pool.map(training.train, [training.STEPS] * 8))
time.monotonic() - start
"""


def by_hand(lab, at_once):
    start = time.monotonic()
    with ThreadPoolExecutor(at_once) as threads:
        for done in threads.map(lab.run, [HERE / "training.py"] * 8):
            assert done.returncode == 0, done.stderr
    return time.monotonic() - start


def step_cost(lab):
    """In one process, taking turns: two processes differ by more than is to be measured."""
    job = lab.process(GPUSESSION_IDLE="20s")  # With this it looks for work every second.
    job(IMPORT + "acquire(0.5); training.train(300); current().release()")
    plain, leased = [], []
    for _ in range(16):  # Each run is long enough for the watcher to look once.
        plain.append(sum(job(TURN_OFF + "training.train(800)")[1:]))
        leased.append(sum(job("with acquire(0.5): times = training.train(800)\ntimes")[1:]))
    job.kill()
    return statistics.median(plain) / 700, statistics.median(leased) / 700


if __name__ == "__main__":
    with lab_on_first_gpu() as lab:
        plain, leased = step_cost(lab)
        report("training step, without and with a session", f"{plain:.4f} and {leased:.4f} ms")
        in_turn, together = by_hand(lab, at_once=1), by_hand(lab, at_once=8)
        report("one after another", f"{in_turn:.1f} s")
        report("all at once, by hand", f"{together:.1f} s: {in_turn / together:.2f}x")
        for mps in (False, True):
            seconds = lab.process()(IMPORT + SWEEP.format(mps))
            ratios = f"{in_turn / seconds:.2f}x, and {together / seconds:.2f}x by hand"
            report(f"Executor(mem=0.1, mps={mps})", f"{seconds:.1f} s: {ratios}")
