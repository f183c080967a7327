"""What the benchmarks share: the tests' stand-in machine and its remote-controlled processes."""

import contextlib
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from lab import Lab
from standin import Machine


@contextlib.contextmanager
def lab_with(gpus):
    """A lab on these stand-in GPUs, or with None on the real driver."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with contextlib.closing(Lab(folder, gpus and Machine(folder, gpus))) as lab:
            yield lab


def report(measure, value):
    print(f"{measure:<66} {value}", flush=True)
