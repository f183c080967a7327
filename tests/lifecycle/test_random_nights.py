"""A queue needs nobody: whatever is submitted in the evening has ended rightly by the morning.

A seed fixes what the user does, but not how the processes interleave. So each check derives what is
right from the `Plan` of each job, and from the ends of the jobs that it was to follow.

A new feature adds its sweep to `sweeps.KINDS` or its command to `plan_the_evening`, notes what it
has asked for in the `Plan`, and adds what it promises to `CHECKS`.
"""

import itertools
import re
import signal
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial

import pytest

from testbed.lab import eventually
from testbed.standin import GiB

from .night import Night
from .store import read_jobs
from .sweeps import ENDLESS, KINDS, last_sweep, until_the_colleague_has_left

#: Seconds by which the time that the kernel gives a file may lag behind the clock.
_FILE_CLOCK_LAG = 0.02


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
    """Returns the steps: every kind of sweep, some more, and changes, in a random order."""
    kinds = [*KINDS, *night.random.sample(KINDS, 1)]
    steps = [partial(night.submit, kind) for kind in kinds]
    night.random.shuffle(steps)
    changes = [cancel_some, cancel_some, hold_some, release_the_held, hold_some, resize, reorder]
    for step in [*(partial(change, night) for change in changes), night.retry_failed, *extra]:
        steps.insert(night.random.randint(1, len(steps)), step)
    last_steps = [partial(cancel_the_endless, night), partial(release_the_held, night)]
    return [*steps, *last_steps, partial(retry_a_failure, night)]


def spend_the_evening(night, steps):
    for step in steps:
        step()
        time.sleep(night.random.uniform(0, 0.3))


def cancel_some(night):
    recent = list(night.plans)[-6:]
    night.cancel(night.random.sample(recent, min(2, len(recent))))


def first_in_line(night, count):
    """Returns some of the jobs that are about to start, so that an edit races with their starts."""
    queued = [id for id, job in read_jobs(night.lab).items() if job.state == "queued"]
    ids = [*queued[:4], max(night.plans)]
    return sorted(set(night.random.sample(ids, min(count, len(ids)))))


def hold_some(night):
    night.edit(first_in_line(night, 2), "--hold")


def release_the_held(night):
    if held := [id for id, plan in night.plans.items() if plan.is_held]:
        night.edit(held, "--release")


def resize(night):
    """Every job that can succeed at all does so with this size, and no other job does."""
    ids = [id for id in first_in_line(night, 3) if night.plans[id].work.state == "done"]
    if ids:
        night.edit(ids, "--mem", "13G", "--priority", night.random.choice(["normal", "low"]))


def reorder(night):
    recent = list(night.plans)[-8:]
    night.edit(night.random.sample(recent, min(3, len(recent))), "--next")


def retry_a_failure(night):
    night.wait_for(lambda: any(job.state == "failed" for job in read_jobs(night.lab).values()))
    night.retry_failed()
    cancel_the_endless(night)  # One of them may have been killed, and so retried.


def cancel_the_endless(night):
    night.cancel([id for id, plan in night.plans.items() if plan.work is ENDLESS])


@contextmanager
def a_low_job_parked(night):
    """A colleague takes every GPU. It yields the id of a job that has had to give way."""
    lab = night.lab
    [id] = night.submit(until_the_colleague_has_left)
    night.wait_for(lambda: night.starts(id))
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
                siblings = [jobs[other] for other in members(night, plan.batch)]
                assert count_running(siblings, attempt.started) <= limit, id


def members(night, batch):
    return [id for id, plan in night.plans.items() if plan.batch == batch]


def count_running(jobs, moment):
    return sum(row.started <= moment < row.ended for job in jobs for row in job.attempt_rows)


def only_low_jobs_have_given_way(night, jobs):
    for id, job in jobs.items():
        assert job.parks == sum(attempt.parks for attempt in job.attempt_rows), id
        if night.plans[id].options.get("--priority") != "low":
            assert job.parks == 0, id


def every_edit_has_applied_whole_or_come_too_late(night, jobs):
    for id, job in jobs.items():
        plan = night.plans[id]
        for attempt in job.attempt_rows:
            if plan.edited_size:
                assert attempt.budget == plan.edited_size * GiB, id
            for held, released in plan.holds:
                assert not held < attempt.started < released, id
        if plan.too_late:
            first = job.attempt_rows[0].started if job.attempt_rows else job.ended
            assert first < min(plan.too_late), id


def only_failures_and_their_dependants_were_retried(night, jobs):
    for id, plan in night.plans.items():
        if plan.retried_as and jobs[id].state not in ("failed", "timeout", "lost"):
            assert jobs[id].state == "cancelled", id
            assert any(night.plans[other].retried_as for other in plan.options["--after"]), id


def every_batch_was_notified_at_its_end(night, jobs):
    for batch in night.notifying:
        sent, ids = night.notifications(batch), members(night, batch)
        assert 1 <= len(sent) <= 1 + night.killed_supervisors, batch  # A notifier looks like one.
        for moment, summary in sent:
            assert moment >= max(jobs[id].ended for id in ids) - _FILE_CLOCK_LAG, batch
            counts = re.findall(r"(\d+) ([a-z]+)", summary.splitlines()[0].partition("ended:")[2])
            assert {state: int(n) for n, state in counts} == Counter(jobs[id].state for id in ids)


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
    every_edit_has_applied_whole_or_come_too_late,
    only_failures_and_their_dependants_were_retried,
    every_batch_was_notified_at_its_end,
    the_driver_has_refused_nothing,
    nothing_is_left,
]
