"""PyTorch jobs of three loads: ``loads.py KIND STEPS [FILE]``.

*heavy* trains wide layers, *small* trains narrow ones, and *light* infers one row at a time. With
FILE it works whenever FILE.go exists, and writes the time of every fifth step to FILE. Otherwise it
prints the seconds that its steps have taken.
"""

import os
import sys
import time

import torch

#: The width of the layers, and the rows in a batch.
SHAPES = {"heavy": (4096, 4096), "small": (128, 64), "light": (4096, 1)}


def make_step(kind):
    width, rows = SHAPES[kind]
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(3))).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batch = torch.randn(rows, width, device="cuda")

    def step():
        if kind == "light":
            with torch.no_grad():
                model(batch)
        else:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        torch.cuda.synchronize()

    return step


def work_on_demand(step, path):
    with open(path, "w", buffering=1) as times:
        while True:
            if os.path.exists(f"{path}.go"):
                for _ in range(5):
                    step()
                print(time.time(), file=times)
            else:
                time.sleep(0.02)


if __name__ == "__main__":
    kind, steps, *path = sys.argv[1:4]
    step = make_step(kind)
    step()
    if path:
        work_on_demand(step, *path)
    start = time.perf_counter()
    for _ in range(int(steps)):
        step()
    print(time.perf_counter() - start)
