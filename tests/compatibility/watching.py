"""Watching jobs from outside, with no command of gpusession's."""

import sys
import time

#: The start of a command line of gpusession's, and of a job that needs so many GiB.
GPUSESSION = sys.executable, "-m", "gpusession"
NEEDS = sys.executable, "-m", "testbed.capped"


def wait_for_states(lab, expected, within=40):
    """Until the store has these states, by id. If it never does, say what the logs hold."""
    deadline = time.monotonic() + within
    while (found := {id: lab.states().get(id) for id in expected}) != expected:
        assert time.monotonic() < deadline, f"{found} never became {expected}.\n{all_logs(lab)}"
        time.sleep(0.05)


def all_logs(lab):
    """What the jobs and their runners have written."""
    paths = sorted(lab.state.glob("*/*.log"))
    return "\n".join(f"{path.name}: {path.read_text()}" for path in paths)


def counted(lab, name):
    """A shell command that adds a line with this name to a file, each time that it runs."""
    return f"echo {name} >> {lab.folder / 'starts'}"


def starts(lab):
    """The names of the `counted` commands that have run, in order."""
    return (lab.folder / "starts").read_text().split()
