"""Timing and reporting, for the benchmarks."""

import contextlib
import statistics
import tempfile
from pathlib import Path

from testbed.lab import Lab
from testbed.standin import Machine

#: The least that any picker with a lock must do.
BASELINE = """
import filelock, pynvml
pynvml.nvmlInit()
for index in range(pynvml.nvmlDeviceGetCount()):
    pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(index))
"""
CLAIM = "import gpusession; gpusession.acquire(0.1)"


@contextlib.contextmanager
def lab_with(gpus):
    """A lab on these stand-in GPUs, or with None on the real driver."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with contextlib.closing(Lab(folder, gpus and Machine(folder, gpus))) as lab:
            yield lab


@contextlib.contextmanager
def lab_on_first_gpu():
    """A lab on the real driver that sees one GPU, whose name is reported."""
    with lab_with(None) as lab:
        gpu = lab.status()["gpus"][0]
        lab.env["CUDA_VISIBLE_DEVICES"] = gpu["uuid"]
        report("GPU", gpu["name"])
        yield lab


def cold(lab, programs, rounds=41):
    """The median milliseconds that each program's code takes in a new interpreter, taking turns."""
    times = {name: [] for name in programs}
    for _ in range(rounds + 1):
        for name, code in programs.items():
            timed = f"import time; t = time.perf_counter()\n{code}\nprint(time.perf_counter() - t)"
            done = lab.run("-c", timed)
            assert done.returncode == 0, done.stderr
            times[name].append(float(done.stdout.split()[-1]) * 1000)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def report(measure, value):
    print(f"{measure:<66} {value}", flush=True)
