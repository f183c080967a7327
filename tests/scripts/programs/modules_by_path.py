"""Code that is found by its path: through `sys.path`, `importlib`, `runpy` and `exec`."""

import importlib.util
import pickle
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "plugins"))

import losses


def load(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


unlisted = load("unlisted", HERE / "settings" / "small.py")
listed = sys.modules["experiment"] = load("experiment", HERE / "settings" / "small.py")
variables = runpy.run_path(str(HERE / "settings" / "small.py"))

width = 1
exec((HERE / "settings" / "small.py").read_text())


def train(rate):
    schedule = pickle.loads(pickle.dumps(listed.Schedule(rate)))
    print(width, globals()["width"], variables["width"], unlisted.Schedule(1).at(1))
    print(importlib.import_module("experiment").width)
    return losses.squared(schedule.at(2))


if __name__ == "__main__":
    print("result", train(0.1))
