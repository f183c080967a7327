import json
import subprocess
import sys

import pytest

from gpusession._usage.file import UsageFile

#: Gives a process a monitor, and a clock that stands at `clock` while that is not None.
MONITOR = """
from gpusession._usage.monitor import Monitor
clock, real_time = None, time.time
time.time = lambda: real_time() if clock is None else clock
monitor = Monitor({every}, {metrics!r})
"""


class Books:
    """A lab with a usage file."""

    def __init__(self, lab):
        self.lab = lab
        self.path = lab.folder / "books" / "usage.db"
        self.metrics = lab.folder / "gpusession.prom"
        self.file = UsageFile(self.path)
        self.started = []
        lab.env["GPUSESSION_USAGE"] = str(self.path)

    def once(self, every, *more, **settings):
        done = self.lab.command("monitor", "--once", "--every", every, *more, **settings)
        assert done.returncode == 0, done.stderr

    def start(self, every, *more):
        """Start the real command."""
        command = [sys.executable, "-m", "gpusession", "monitor", "--every", every, *more]
        self.started.append(subprocess.Popen(command, env=self.lab.env, stderr=subprocess.PIPE))
        return self.started[-1]

    def stepped(self, every, metrics=None, **options):
        """Start a monitor that samples when it is told, so that a test can cover hours."""
        process = self.lab.process(**options)
        process(MONITOR.format(every=every, metrics=metrics and str(metrics)))
        process.at = lambda moment: process(f"clock = {moment}; monitor.sample()")
        return process

    def usage(self, *arguments, **settings):
        done = self.lab.command("usage", "--json", *arguments, **settings)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def users(self, *arguments):
        return {user["user"]: user for user in self.usage(*arguments)["users"]}


@pytest.fixture
def books(build):
    """Called like `build`."""
    made = []

    def books(*gpus, **options):
        made.append(Books(build(*gpus, **options)))
        return made[-1]

    yield books
    for process in (process for each in made for process in each.started):
        process.kill()
        process.communicate()
