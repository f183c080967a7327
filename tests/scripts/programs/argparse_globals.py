"""A script with no `__main__` guard, whose functions use and change its globals."""

import argparse
import json
import os
import sys
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--out", type=Path, default=Path("results"))
parser.add_argument("--decay", type=lambda text: float(text) / 100, default="50")
args, _ = parser.parse_known_args()

args.out.mkdir()  # This fails if the top is run twice.
os.environ["RUN_NAME"] = "baseline"
sys.setrecursionlimit(5000)
history = open(args.out / "history.txt", "w")
history.write("epoch loss\n")
best = float("inf")
print("Training with", args)


def depth(n):
    return n and 1 + depth(n - 1)


def note(epoch, loss):
    global best
    best = min(best, loss)
    print(epoch, loss, file=history)


def train(rate):
    for epoch in range(args.epochs):
        note(epoch, rate * args.decay**epoch)
    about = {"script": Path(__file__).name, "run": os.environ["RUN_NAME"], "depth": depth(2000)}
    (args.out / "about.json").write_text(json.dumps(about))
    print(parser.format_usage(), __name__, __doc__)
    return best


print("result", train(0.1))
history.write("finished\n")
history.close()
