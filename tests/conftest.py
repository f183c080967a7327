import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from testbed.lab import Lab
from testbed.standin import Gpu, Machine

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
# A suite that is started in the background ignores Ctrl-C, and under nohup a hang-up too. Its
# children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture
def folder():
    """Unlike `tmp_path`, other users can reach it."""
    path = Path(tempfile.mkdtemp(prefix="gpusession-test-")).resolve()
    path.chmod(0o777)
    yield path
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def build(folder):
    """`build(2)` or `build(Gpu(...), ...)` gives a lab on the stand-in driver."""
    labs = []

    def build(*gpus, **options):
        if len(gpus) == 1 and isinstance(gpus[0], int):
            gpus = [Gpu()] * gpus[0]
        home = folder / str(len(labs))
        home.mkdir()
        home.chmod(0o777)
        labs.append(Lab(home, Machine(home, gpus, **options)))
        return labs[-1]

    yield build
    for lab in labs:
        lab.close()


@pytest.fixture
def real(folder):
    """A lab on whatever driver this machine has."""
    lab = Lab(folder)
    yield lab
    lab.close()
