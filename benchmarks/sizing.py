"""A sweep of 24 trainings of three sizes on one real GPU, with each way of choosing `--mem`."""

import json
import os
import re
import sys
import time
from pathlib import Path

GiB, MiB = 2**30, 2**20
#: Rows in a batch. On an 80 GB card the jobs need about 3%, 11% and 25% of it.
BATCHES = (30_000, 180_000, 420_000)


def train(rows):
    """Prints the most that it needed, and the most that PyTorch's pool held."""
    import pynvml
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    layers = [m for _ in range(8) for m in (torch.nn.Linear(1024, 1024), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers).cuda()
    for _ in range(10):
        model(torch.randn(rows, 1024, device="cuda")).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
        model.zero_grad()
    torch.cuda.synchronize()
    pynvml.nvmlInit()
    listed = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    [held] = (p.usedGpuMemory for p in listed if p.pid == os.getpid())
    pool = torch.cuda.memory_reserved()
    print(json.dumps([torch.cuda.max_memory_allocated() + held - pool, pool]))


def sweep(lab, options_by_batch):
    """Gives the seconds that it took, and each job with its batch and its own figures."""
    known, start = len(lab.history()), time.monotonic()
    for options in dict.fromkeys(options_by_batch.values()):
        ours = [rows for rows in BATCHES if options_by_batch[rows] == options]
        lines = [f"{sys.executable} {__file__} {rows} {seed}" for seed in range(8) for rows in ours]
        lab.submit(*options, "--file", "-", stdin="\n".join(lines))
    assert lab.command("wait", timeout=600).returncode == 0
    jobs = lab.history()[known:]
    seconds = time.monotonic() - start
    for job in jobs:
        [figures] = re.findall(r"(?m)^\[\d.*", Path(job["log"]).read_text())
        job["rows"], (job["need"], job["pool"]) = (
            int(job["command"].split()[2]),
            json.loads(figures),
        )
    return seconds, jobs


def main():
    from gpusession._core.sizes import budget_for
    from testbed.timing import lab_on_first_gpu, report

    def describe(name, seconds, jobs):
        worst = max((job["memory"] - 512 * MiB) / job["need"] for job in jobs)
        reserved, needed = (sum(job[key] for job in jobs) / GiB for key in ("memory", "need"))
        retries = sum(job["attempts"] - 1 for job in jobs)
        report(
            name,
            f"{seconds:.1f} s; {reserved:.0f} GiB reserved for {needed:.0f} needed; at most "
            f"{worst:.2f} times the peak plus 512 MiB; {retries} retries",
        )

    with lab_on_first_gpu() as lab:
        lab.run(__file__, BATCHES[0])  # So that the first sweep does not pay for a cold disk.
        for name in ("auto, first run", "auto, second run"):
            seconds, jobs = sweep(lab, dict.fromkeys(BATCHES, ("--mem", "auto")))
            describe(name, seconds, jobs)
        # By hand, each size gets the least that holds its pool.
        best = {job["rows"]: ("--mem", str(budget_for(job["pool"]))) for job in jobs}
        describe("the best sizes by hand", *sweep(lab, best))
        describe("a whole GPU each", *sweep(lab, dict.fromkeys(BATCHES, ())))


if __name__ == "__main__":
    train(int(sys.argv[1])) if sys.argv[1:] else main()
