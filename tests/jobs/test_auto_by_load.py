"""``mem="auto"`` packs a sweep by its load too."""

import sys

import pytest

from testbed.lab import eventually
from tests.parking.conftest import Job
from tests.parking.test_pauses import neighbour

pytestmark = pytest.mark.slow
PROGRAM = """
import os, sys, time
from testbed.standin import MiB, cuda
cuda.context()
pointer, end = cuda.alloc(MiB), time.monotonic() + 4
while time.monotonic() < end:
    cuda.work(pointer, int(sys.argv[1]))
    time.sleep(0.02)
with open(os.environ["GPUSESSION_JOB_ID"] + ".ended", "w") as file:
    print(time.time(), file=file)
"""


def most_at_once(jobs):
    return max(sum(o["started"] <= job["started"] < o["ended"] for o in jobs) for job in jobs)


def sweep(lab, load, count):
    (lab.folder / "job.py").write_text(PROGRAM)
    lines = f"{sys.executable} job.py {load}\n" * count
    ids = lab.submit("--mem", "auto", "--file", "-", stdin=lines, cwd=lab.folder)
    eventually(lambda: {lab.states()[id] for id in ids} == {"done"}, within=90)
    jobs = [job for job in lab.history() if job["id"] in ids]
    # A supervisor records the end after it has ended the lease, so the next job may start before.
    return [job | {"ended": float((lab.folder / f"{job['id']}.ended").read_text())} for job in jobs]


@pytest.mark.parametrize(("load", "at_once"), [(98, {1, 2}), (9, {4})])
def test_a_sweep_learns_its_load_from_its_first_job(build, load, at_once):
    first, *rest = sweep(build(1), load, 5)
    assert load / 200 < first["load"] <= load / 100
    assert most_at_once(rest) in at_once


def test_beside_a_colleague_jobs_whose_load_is_unknown_run_one_at_a_time(build):
    lab = build(1)
    neighbour(lab, load=60, arguments=None)("is_working = True")
    jobs = sweep(lab, 60, 3)
    assert {job["load"] for job in jobs} == {None}
    assert most_at_once(jobs) == 1


def test_a_light_trial_run_does_not_let_a_heavy_sweep_crowd_a_colleague(build):
    lab = build(1)
    [trial] = sweep(lab, 9, 1)
    assert trial["load"] < 0.1
    neighbour(lab, load=60, arguments=None)("is_working = True")
    assert most_at_once(sweep(lab, 98, 3)) == 1


def test_a_sweep_with_new_arguments_is_packed_by_the_load_of_earlier_runs(build):
    lab = build(1)
    sweep(lab, 98, 1)
    assert most_at_once(sweep(lab, 97, 4)) <= 2


def test_a_job_that_waits_for_load_says_so_and_reserves_nothing(build):
    lab = build(1)
    job = Job(lab, "job", 500, "load=98")
    lab.submit("--mem", "4G+", *job.words)
    eventually(lambda: any((lease["load"] or 0) > 0.7 for lease in lab.leases()))
    waiter = lab.waiter("'16G+'")
    assert 'your "auto" jobs here already count as a full load' in waiter.said
    lab.colleague("'16GiB', timeout=0")
