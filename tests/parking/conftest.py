import sys

import pytest

from testbed.lab import eventually


class Job:
    """The command `testbed.busy`, seen from outside."""

    def __init__(self, lab, name="job", mebibytes=500, *options):
        self._steps = lab.folder / f"{name}.steps"
        self.arguments = [str(self._steps), str(mebibytes), *options]
        self.words = [sys.executable, "-m", "testbed.busy", *self.arguments]

    @property
    def steps(self):
        return self._steps.stat().st_size if self._steps.exists() else 0

    def check_runs(self):
        before = self.steps
        eventually(lambda: self.steps > before + 2)


@pytest.fixture
def build(build):
    """Labs whose driver can park. No test may step on either of its traps."""
    labs = []

    def parkable(*gpus, **options):
        labs.append(build(*gpus or [1], **{"parking": 0.0, **options}))
        return labs[-1]

    yield parkable
    assert [lab.machine.traps for lab in labs] == [0] * len(labs)


@pytest.fixture
def lab(build):
    return build()


def start_low(lab, job, *options, mem="20G"):
    [id] = lab.submit("--priority", "low", "--mem", mem, *options, *job.words)
    job.check_runs()
    return id


def command_line(lab):
    """A process that runs a command as `main([...])`, with no Python to start first."""
    process = lab.process(prelude="from gpusession._cli import main\n")
    process("import gpusession._cli.park")
    return process


def finish(lab):
    (lab.folder / "stop").touch()
    assert lab.command("wait").returncode == 0
