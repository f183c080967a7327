"""A learning-rate sweep with more jobs than fit at once. Each job waits for its own room.

It trains with CuPy on a GPU, and with NumPy on simulated GPUs:

    GPUSESSION_SIMULATE=2x24GiB python examples/sweep.py
"""

import importlib
import time
from concurrent.futures import as_completed

import numpy

import gpusession


def train(rate):
    dev = gpusession.current()
    print(f"rate {rate:<6g} placed on GPU {dev.index} ({dev.name})", flush=True)
    return fit_spiral(array_module(), rate)


def array_module():
    return importlib.import_module("numpy" if gpusession.status().simulated else "cupy")


def fit_spiral(xp, rate, seconds=2):
    """Teach a small network to tell the two arms of a spiral apart."""
    random = numpy.random.default_rng(0)
    radius, arm = random.uniform(0.1, 1, 512), random.integers(2, size=512)
    angle = 7 * radius + numpy.pi * arm
    x = xp.asarray(numpy.c_[radius * numpy.cos(angle), radius * numpy.sin(angle), numpy.ones(512)])
    y = xp.asarray(arm[:, None])
    inner, outer = xp.asarray(random.normal(0, 2, (3, 48))), xp.zeros((48, 1))
    stop = None
    while stop is None or time.monotonic() < stop:
        hidden = xp.tanh(x @ inner)
        guess = 0.5 + 0.5 * xp.tanh(hidden @ outer / 2)
        error = (guess - y) / len(y)
        inner -= rate * x.T @ (error @ outer.T * (1 - hidden**2))
        outer -= rate * hidden.T @ error
        stop = stop or time.monotonic() + seconds  # The first step compiles kernels.
    return float(((guess > 0.5) == y).mean())


if __name__ == "__main__":
    gpus = gpusession.status().gpus
    rates = numpy.geomspace(0.001, 1, 2 * len(gpus) + 4).round(4).tolist()
    print(
        f"{len(rates)} jobs that each want half a GPU, on {len(gpus)} x {gpus[0].name}", flush=True
    )
    # With preload, the array library is imported once and not in every job.
    with gpusession.Executor(mem=0.5, preload=[array_module().__name__]) as pool:
        jobs = {pool.submit(train, rate): rate for rate in rates}
        for job in as_completed(jobs):
            waiting = sum(not other.running() and not other.done() for other in jobs)
            result = f"finished with accuracy {job.result():.0%}"
            print(f"rate {jobs[job]:<6g} {result}; {waiting} waiting for room", flush=True)
    print(f"best rate: {jobs[max(jobs, key=lambda job: job.result())]:g}")
