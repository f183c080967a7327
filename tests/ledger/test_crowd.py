"""Sixty-four processes at once. The stand-in driver, not the ledger, says whether they fitted."""

import contextlib
import random
import select
import subprocess
import sys

import pytest

from testbed.lab import TESTBED, eventually
from testbed.standin import GiB


@contextlib.contextmanager
def crowd(lab):
    command = [sys.executable, TESTBED / "crowd_job.py", lab.folder / "done"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with contextlib.ExitStack() as stack:
        jobs = []
        for _ in range(64):
            jobs.append(
                stack.enter_context(subprocess.Popen(command, env=lab.env, bufsize=0, **pipes))
            )
            stack.callback(jobs[-1].kill)
        for job in jobs:
            assert job.stdout.readline() == b"ready\n"
        for job in jobs:
            job.stdin.close()
        yield jobs


def check_clean(lab):
    assert lab.machine.refusals == 0
    assert all(lab.machine.peak(gpu) > 20 * GiB for gpu in range(8))
    assert lab.leases() == lab.status()["queue"] == []
    eventually(lambda: not any(lab.machine.used(gpu) for gpu in range(8)))
    lab.holder("count=8, timeout=0")


@pytest.mark.slow
def test_all_finish(build):
    lab = build(8)
    with crowd(lab) as jobs:
        eventually(lambda: all(lab.machine.used(gpu) > 20 * GiB for gpu in range(8)), within=120)
        (lab.folder / "done").touch()
        assert [job.stdout.read() for job in jobs] == [b"holding\nfinished\n"] * 64
        assert [job.wait() for job in jobs] == [0] * 64
    check_clean(lab)


@pytest.mark.slow
def test_holders_killed_at_random_leave_nothing(build):
    lab, chance = build(8, linger=0.15), random.Random(2)
    with crowd(lab) as jobs:
        waiting, holding = {job.stdout: job for job in jobs}, []
        while waiting or holding:
            for pipe in select.select(list(waiting), [], [], 0.02)[0]:
                assert pipe.readline() == b"holding\n"
                holding.append(waiting.pop(pipe))
            if len(holding) > 30 or not waiting:
                victim = holding.pop(chance.randrange(len(holding)))
                victim.kill()
                victim.wait()
    check_clean(lab)
