"""A queue needs nobody: whatever is submitted in the evening has ended rightly by the morning.

A seed fixes what the user does, but not how the processes interleave. So each check derives what is
right from the `Plan` of each job, and from the ends of the jobs that it was to follow.

A new feature adds its sweep to `sweeps.KINDS` or its command to `plan_the_evening`, notes what it
has asked for in the `Plan`, and adds what it promises to `CHECKS`.
"""

import itertools
import signal
import time
from contextlib import contextmanager
from functools import partial

import pytest

from testbed.lab import eventually

from .night import Night
from .store import read_jobs
from .sweeps import ENDLESS, KINDS, last_sweep, until_the_colleague_has_left


def seeds(quick, slow):
    return [*quick, *(pytest.param(seed, marks=pytest.mark.slow) for seed in slow)]


@pytest.fixture
def night(build, seed):
    night = Night(build(1 + seed % 2, parking=0.05), seed)
    yield night
    night.close()


@pytest.mark.parametrize("seed", seeds(quick=[1], slow=range(2, 6)))
def test_a_night_with_nobody_there(night):
    spend_the_evening(night, plan_the_evening(night))
    with a_low_job_parked(night):
        night.submit(last_sweep)
    check_the_morning(night, night.sleep())


@pytest.mark.parametrize("seed", seeds(quick=[], slow=range(101, 105)))
def test_a_night_with_kills(night):
    kills = [night.kill_the_runner, night.kill_a_supervisor, night.kill_a_job]
    spend_the_evening(night, plan_the_evening(night, extra=kills * 2))
    with a_low_job_parked(night) as parked:
        night.submit(last_sweep)
        night.kill_a_supervisor(of=parked)
    # No `submit` follows these, which would start a new runner.
    for kill in night.random.sample([night.kill_the_runner, night.kill_a_supervisor], 2):
        time.sleep(night.random.uniform(0, 1))
        kill()
    check_the_morning(night, night.sleep(meanwhile=night.follow_advice))


def plan_the_evening(night, extra=()):
    """Returns the steps: every kind of sweep, some more, and cancels, in a random order."""
    kinds = [*KINDS, *night.random.sample(KINDS, 1)]
    steps = [partial(night.submit, kind) for kind in kinds]
    night.random.shuffle(steps)
    for step in [partial(cancel_some, night)] * 2 + list(extra):
        steps.insert(night.random.randint(1, len(steps)), step)
    return [*steps, partial(cancel_the_endless, night)]


def spend_the_evening(night, steps):
    for step in steps:
        step()
        time.sleep(night.random.uniform(0, 0.3))


def cancel_some(night):
    recent = list(night.plans)[-6:]
    night.cancel(night.random.sample(recent, min(2, len(recent))))


def cancel_the_endless(night):
    night.cancel([id for id, plan in night.plans.items() if plan.work is ENDLESS])


@contextmanager
def a_low_job_parked(night):
    """A colleague takes every GPU. It yields the id of a job that has had to give way."""
    lab = night.lab
    [id] = night.submit(until_the_colleague_has_left)
    eventually(lambda: night.starts(id), within=120)
    colleague = lab.colleague(f"count={len(lab.machine.uuids)}")
    eventually(lambda: read_jobs(lab)[id].state == "parked")
    yield id
    (lab.folder / "left").touch()
    colleague.kill()


def check_the_morning(night, jobs):
    for job in jobs.values():
        outcomes = [attempt.outcome for attempt in job.attempt_rows]
        print(job.id, job.state, job.exit, job.signal, outcomes, job.parks, job.error, job.note)
    assert jobs.keys() == night.plans.keys()
    for check in CHECKS:
        check(night, jobs)


def right_ends(plan, job, jobs):
    """Returns each state, with its exit code and signal, in which this job may have ended."""
    if any(jobs[id].state != "done" for id in plan.options.get("--after", ())):
        return [("cancelled", None, None)]
    work = plan.work
    ends = [(work.state, work.exit, signal.SIGTERM if work.state == "timeout" else None)]
    if plan.was_killed:
        ends += [("failed", None, signal.SIGKILL), ("timeout", 124, signal.SIGKILL)]
    if plan.may_be_lost:
        ends.append(("lost", None, None))
    if plan.cancelled_by:
        # Only a job that had ended by then can have escaped it. Others exit in their own ways.
        ends = ends if job.ended < plan.cancelled_by else []
        ends.append(("cancelled", job.exit, job.signal))
    return ends


def every_job_has_its_right_end(night, jobs):
    for id, job in jobs.items():
        assert (job.state, job.exit, job.signal) in right_ends(night.plans[id], job, jobs), id
    assert sum(job.state == "lost" for job in jobs.values()) <= night.killed_supervisors


def only_failed_jobs_have_an_error(night, jobs):
    for id, job in jobs.items():
        assert (job.error is not None) == (job.state == "failed"), id
        if job.error and not job.signal:
            assert job.error.startswith(night.plans[id].work.error), id


def no_job_has_run_twice_unasked(night, jobs):
    for id, job in jobs.items():
        plan, attempts = night.plans[id], job.attempt_rows
        assert len(attempts) == job.attempts, id
        # An attempt that is ended from outside may not have come as far as its first command.
        was_cut_short = job.state in ("cancelled", "lost") or job.signal == signal.SIGKILL
        assert len(attempts) - was_cut_short <= night.starts(id) <= len(attempts), id
        for earlier, later in itertools.pairwise(attempts):
            assert plan.options["--mem"] == "auto", id
            assert earlier.outcome == "out_of_memory", id
            assert earlier.ended <= later.started, id
            assert earlier.budget < later.budget, id


def every_attempt_has_ended(night, jobs):
    for id, job in jobs.items():
        for attempt in job.attempt_rows:
            assert attempt.started <= attempt.ended <= job.ended, id
            assert attempt.parked_since is None, id
        if job.state != "cancelled":
            assert job.attempt_rows[-1].outcome == job.state, id


def no_job_has_started_out_of_turn(night, jobs):
    for id, job in jobs.items():
        plan = night.plans[id]
        for attempt in job.attempt_rows:
            if plan.cancelled_by:
                assert attempt.started < plan.cancelled_by, id
            for earlier in plan.options.get("--after", ()):
                assert jobs[earlier].state == "done", id
                assert jobs[earlier].ended <= attempt.started, id
            if limit := plan.options.get("--max-running"):
                siblings = [other for other in jobs.values() if other.batch == job.batch]
                assert count_running(siblings, attempt.started) <= limit, id


def count_running(jobs, moment):
    return sum(row.started <= moment < row.ended for job in jobs for row in job.attempt_rows)


def only_low_jobs_have_given_way(night, jobs):
    for id, job in jobs.items():
        assert job.parks == sum(attempt.parks for attempt in job.attempt_rows), id
        if night.plans[id].options.get("--priority") != "low":
            assert job.parks == 0, id


def the_driver_has_refused_nothing(night, jobs):
    assert night.lab.machine.refusals == 0
    assert night.lab.machine.traps == 0


def nothing_is_left(night, jobs):
    lab = night.lab
    eventually(lambda: not lab.detached())
    for gpu in range(len(lab.machine.uuids)):
        assert lab.machine.used(gpu) == 0
    # With every job ended and every process gone, it is too late for this look to mend anything.
    assert lab.leases() == []


CHECKS = [
    every_job_has_its_right_end,
    only_failed_jobs_have_an_error,
    no_job_has_run_twice_unasked,
    every_attempt_has_ended,
    no_job_has_started_out_of_turn,
    only_low_jobs_have_given_way,
    the_driver_has_refused_nothing,
    nothing_is_left,
]
