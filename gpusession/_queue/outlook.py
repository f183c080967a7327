"""The order in which a user's queued jobs can expect to start, and what each of them waits for."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from .._core.backlog import Candidate, rank
from .._core.choice import name_jobs
from .._core.lifecycle import ENDED
from .._core.sizes import is_auto, parse_floor, parse_mem
from .._store import jobs, queues
from .._store.database import Database
from .._store.jobs import Job
from .._store.queues import Batch
from ..errors import GpuSessionError


class Prospect(NamedTuple):
    job: Job
    waits_for: str


class _Position(NamedTuple):
    """A sort key."""

    held: bool
    low: bool
    minus_precedence: int
    #: How many jobs must start, one after another, before this one stands in line.
    round: int


def candidate_of(batch: Batch, job: int) -> Candidate:
    """Raises if a later release has stored a size that this one cannot read."""
    options = batch.options
    low = options.get("priority") == "low"
    mem = options.get("mem")
    size = ("auto", parse_floor(mem)) if is_auto(mem) else parse_mem(mem)
    request = json.dumps([size, options.get("mps", False), low])
    return Candidate(
        job,
        batch.id,
        request,
        batch.place,
        low=low,
        next=bool(batch.next),
        precedence=batch.precedence,
        max_time=options.get("max_time"),
        origin=batch.origin,
    )


def prospects(db: Database, held_back: Collection[int]) -> list[Prospect]:
    """Returns all queued jobs. Their order is a forecast, since it also depends on others' jobs.

    *held_back* has the ids of the jobs in line that a house rule or their load keeps waiting.
    """
    queued = jobs.queued(db)
    submitted = {job.id: job for job in queued if job.batch}
    running = queues.active_counts(db)
    ids = {job.batch for job in queued if job.batch} | running.keys()
    batches = {id: queues.batch(db, id) for id in ids}
    states = jobs.states_of(db, {id for batch in batches.values() for id in batch.after})
    awaited = {
        batch.id: [id for id in batch.after if id in states and states[id] not in ENDED]
        for batch in batches.values()
    }
    running_of_origin: Counter[int] = Counter()
    for id, count in running.items():
        running_of_origin[batches[id].origin] += count
    full = {
        batch.id
        for batch in batches.values()
        if batch.max_running and running_of_origin[batch.origin] >= batch.max_running
    }

    positions, ahead = _positions(list(submitted.values()), batches, awaited, held_back, full)

    def waits_for(job: Job) -> str:
        batch = batches[job.batch or 0]
        if job.id in held_back:
            return "a rule: see status"
        if batch.held:
            return "--release"
        if awaited[batch.id]:
            return f"{name_jobs(awaited[batch.id])} to succeed"
        if job.id in ahead:
            return f"job {ahead[job.id]} to start"
        if batch.id in full:
            return f"--max-running {batch.max_running}"
        return "the machine" if (job.note or "").startswith(jobs.CANNOT_START) else "room"

    # A `run` or a task that waits for another attempt stands in line by itself.
    found = [Prospect(job, "room") for job in queued if not job.batch]
    in_order = sorted(submitted.values(), key=lambda job: (positions[job.id], job.id))
    return found + [Prospect(job, waits_for(job)) for job in in_order]


def _positions(
    queued: Sequence[Job],
    batches: Mapping[int, Batch],
    awaited: Mapping[int, Sequence[int]],
    held_back: Collection[int],
    full: Collection[int],
) -> tuple[dict[int, _Position], dict[int, int]]:
    """Returns each job's position, and the job that must start before it may stand in line.

    *full* has the ids of the batches that are at their `--max-running`.
    """
    shapes = {id: _shape(batch) for id, batch in batches.items()}
    candidates = [shapes[job.batch or 0]._replace(job=job.id) for job in queued]
    positions: dict[int, _Position] = {}
    ahead: dict[int, int] = {}
    #: A lane is a set of jobs that start one after another. This has the latest job of each.
    latest: dict[object, int] = {}
    for candidate in sorted(candidates, key=rank):
        batch, (low, minus_precedence, _) = batches[candidate.batch], rank(candidate)
        position = _Position(bool(batch.held), low, minus_precedence, 0)
        if not batch.held and not awaited[batch.id]:
            place = batch.queue, batch.place
            like = batch.queue, candidate.like
            lanes: list[object]
            if candidate.job in held_back or like in latest:
                lanes = [like]
            elif batch.id in full:
                lanes = [(place, batch.origin)]
            else:
                lanes = [(place, batch.origin), (place, candidate.request)]
            before = [latest[lane] for lane in lanes if lane in latest]
            if not before and low and place in latest:
                before = [latest[place]]
            if before:
                ahead[candidate.job] = last = max(before, key=lambda id: (positions[id], id))
                position = position._replace(round=positions[last].round + 1)
            latest.update(dict.fromkeys(lanes, candidate.job))
            if not low and (place, candidate.request) in lanes:  # Low jobs wait for such a job.
                latest[place] = candidate.job
        positions[candidate.job] = position

    last_round = max((position.round for position in positions.values()), default=0)
    for job in queued:  # They are in the order of their ids, and a job follows only earlier ones.
        if earlier := awaited[job.batch or 0]:
            own = positions[job.id]._replace(round=last_round + 1)
            positions[job.id] = max([own, *(positions[id] for id in earlier if id in positions)])
    return positions, ahead


def _shape(batch: Batch) -> Candidate:
    try:
        return candidate_of(batch, 0)
    except GpuSessionError:
        return Candidate(0, batch.id, str(batch.options), batch.place)
