"""Jobs and their attempts, as they are read from the store. docs/store.md describes each column."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._core.choice import Choice
from .._core.lifecycle import ACTIVE, FAILURES, Kind, State
from .._core.text import LONGEST_LABEL
from ..errors import InvalidRequestError
from .database import Database

IS_ACTIVE = "state IN ({})".format(", ".join(f"'{state}'" for state in sorted(ACTIVE)))
IS_QUEUED = f"state = '{State.QUEUED}'"
#: The note of a queued job begins with this if the machine, and not a lack of room, holds it up.
CANNOT_START = "It cannot start yet."
#: And that of a cancelled job with this, if a job that it was to follow did not succeed.
WAS_TO_FOLLOW = "It was to follow job"
#: It takes the origin twice.
OF_ORIGIN = "batch IN (SELECT ? UNION SELECT batch FROM parts WHERE origin = ?)"
_LARGEST_ID = 2**63 - 1
#: Old releases of SQLite take no more values in one query.
_MOST_VALUES = 999
_JOBS = """
SELECT jobs.*, COALESCE(origin, jobs.batch) AS origin, held AND ended IS NULL AS held,
    (SELECT retry_of FROM retries WHERE job = jobs.id) AS retry_of,
    (SELECT MAX(job) FROM retries WHERE retry_of = jobs.id) AS retried_as
FROM jobs LEFT JOIN parts USING (batch)
"""


class JobKey(NamedTuple):
    """Names one job. A store that replaces a damaged one may give the same id to another job."""

    id: int
    submitted: float


class LeaseFigures(NamedTuple):
    """What the history keeps of an attempt's lease."""

    label: str | None
    gpus: list[int]
    uuids: list[str]
    budget: int
    peak: int | None
    simulated: bool
    load: float | None = None


class Job(NamedTuple):
    """One row of `jobs`. The figures of its lease are those of its latest attempt."""

    id: int
    kind: Kind
    state: State
    label: str | None
    command: str | None
    argv: list[str] | None
    folder: str | None
    options: dict[str, Any] | None
    batch: int | None
    submitted: float
    started: float | None
    ended: float | None
    attempts: int
    gpus: list[int] | None
    memory: int | None
    peak: int | None
    simulated: bool
    exit: int | None
    signal: int | None
    cause: str | None
    note: str | None
    error: str | None
    token: str | None
    pid: int | None
    pid_started: float | None
    cancel_asked: int
    parks: int
    parking: dict[str, Any] | None
    #: What tells a task from the others of its function.
    arguments: str | None
    #: The same for all jobs of one `submit` or `retry`, whichever batch an edit has moved them to.
    origin: int | None
    held: bool
    retry_of: int | None
    retried_as: int | None
    load: float | None
    #: While it is paused, the PID and the time of start of each process that is locked.
    paused: list[tuple[int, float | None]] | None

    @property
    def key(self) -> JobKey:
        return JobKey(self.id, self.submitted)

    @property
    def is_editable(self) -> bool:
        return self.state is State.QUEUED and self.batch is not None and self.attempts == 0


class AttemptRow(NamedTuple):
    """One row of `attempts`."""

    job: int
    number: int
    uuids: list[str]
    budget: int
    peak: int | None
    started: float
    ended: float | None
    parks: int
    parked_seconds: float
    parked_since: float | None
    paused_seconds: float
    paused_since: float | None
    load: float | None
    outcome: str | None
    exit: int | None
    signal: int | None
    error: str | None


class Times(NamedTuple):
    """The seconds that a job has spent waiting for its leases, and running."""

    waited: float
    ran: float


def get(db: Database, key: JobKey) -> Job | None:
    found = where(db, "id = ? AND submitted = ?", *key)
    return found[0] if found else None


def by_ids(db: Database, ids: Iterable[int]) -> list[Job]:
    """Returns these jobs in the order given. An id that does not exist is an error."""
    wanted = list(dict.fromkeys(ids))
    possible = [id for id in wanted if 0 < id <= _LARGEST_ID]
    found: dict[int, Job] = {}
    for start in range(0, len(possible), _MOST_VALUES):
        some = possible[start : start + _MOST_VALUES]
        rows = where(db, f"id IN ({', '.join('?' for _ in some)})", *some)
        found.update((job.id, job) for job in rows)
    for id in wanted:
        if id not in found:
            raise InvalidRequestError(f"There is no job {id}.", fix="See `gpusession history`.")
    return [found[id] for id in wanted]


def since(db: Database, time: float) -> list[Job]:
    """Returns the jobs that had not ended by this Unix time."""
    return where(db, "ended IS NULL OR ended >= ?", time)


def chosen(db: Database, choice: Choice) -> list[Job]:
    """Returns the jobs that the choice covers, by id. An id that does not exist is an error."""
    found = by_ids(db, choice.ids)
    for first, last in choice.ranges:
        found += where(db, "id BETWEEN ? AND ?", min(first, _LARGEST_ID), min(last, _LARGEST_ID))
    for label in choice.labels:
        # The jobs of a grid also go by their label as it was typed, with its braces.
        as_option = json.dumps({"label": label})[1:-1]
        as_shown = json.dumps(label[:LONGEST_LABEL])
        found += where(db, "label = ? OR INSTR(options, ?)", as_shown, as_option)
    for member in by_ids(db, choice.batches):
        found += of_origin(db, member.origin) if member.origin else [member]
    return sorted({job.id: job for job in found}.values(), key=lambda job: job.id)


def of_origin(db: Database, origin: int) -> list[Job]:
    """Returns the jobs of one `submit` or `retry`."""
    return where(db, OF_ORIGIN, origin, origin)


def unretried_failures(db: Database) -> list[Job]:
    """Returns the submitted jobs that went wrong, and that no later job repeats."""
    states = ", ".join(f"'{state}'" for state in sorted(FAILURES))
    return where(db, f"state IN ({states}) AND batch IS NOT NULL AND retried_as IS NULL")


def unretried_dependants(db: Database) -> list[Job]:
    """Returns the jobs that a failure before them has cancelled, and that no later job repeats."""
    condition = f"state = '{State.CANCELLED}' AND note LIKE ? AND retried_as IS NULL"
    return where(db, condition, f'"{WAS_TO_FOLLOW}%')


def latest_retry(db: Database, id: int) -> int:
    """Follows a job's retries to the last one. For a job with none, it returns *id*."""
    while True:
        [(retry,)] = db.execute("SELECT MAX(job) FROM retries WHERE retry_of = ?", id)
        if retry is None:
            return id
        id = retry


def queued(db: Database) -> list[Job]:
    return where(db, IS_QUEUED)


def held_ids(db: Database) -> list[int]:
    query = (
        f"SELECT id FROM jobs WHERE {IS_QUEUED} AND batch IN (SELECT batch FROM parts WHERE held)"
    )
    return sorted(id for (id,) in db.execute(query))


def is_empty(db: Database) -> bool:
    return not db.execute("SELECT 1 FROM jobs LIMIT 1")


def unfinished_submitted(db: Database) -> list[Job]:
    return where(db, "ended IS NULL AND batch IS NOT NULL")


def with_a_launcher(db: Database) -> list[Job]:
    """Returns the jobs that depend on a live process: all unfinished ones but the job queue's."""
    return where(db, f"{IS_ACTIVE} OR ({IS_QUEUED} AND batch IS NULL)")


def with_a_checkpoint(db: Database) -> list[Job]:
    """Returns the jobs that a launcher has parked, or has begun to park."""
    return where(db, f"{IS_ACTIVE} AND parking IS NOT NULL")


def paused(db: Database) -> list[Job]:
    return [job for job in where(db, IS_ACTIVE) if job.paused]


def unable_to_start(db: Database) -> list[Job]:
    # Only the first queued job of a batch is ever tried.
    firsts = f"SELECT MIN(id) FROM jobs WHERE {IS_QUEUED} GROUP BY batch"
    return where(db, f"id IN ({firsts}) AND note LIKE ?", f'"{CANNOT_START}%')


def batches_of_unfinished(db: Database) -> dict[int, int | None]:
    """Returns the batch of each job that has not ended, by the job's id."""
    return dict(db.execute("SELECT id, batch FROM jobs WHERE ended IS NULL"))


def states_of(db: Database, ids: Collection[int]) -> dict[int, State]:
    """Returns the state of each of these jobs, but for those that have been pruned."""
    states, wanted = {}, list(ids)
    for start in range(0, len(wanted), _MOST_VALUES):
        some = wanted[start : start + _MOST_VALUES]
        query = f"SELECT id, state FROM jobs WHERE id IN ({', '.join('?' for _ in some)})"
        states.update({id: State(state) for id, state in db.execute(query, *some)})
    return states


def attempts_of(db: Database, jobs: Sequence[Job]) -> Mapping[int, list[AttemptRow]]:
    """Returns the attempts of these jobs in order, by the job's id."""
    attempts: dict[int, list[AttemptRow]] = defaultdict(list)
    ids = [job.id for job in jobs]
    for start in range(0, len(ids), _MOST_VALUES):
        some = ids[start : start + _MOST_VALUES]
        query = (
            f"SELECT {', '.join(AttemptRow._fields)} FROM attempts "
            f"WHERE job IN ({', '.join('?' for _ in some)}) ORDER BY job, number"
        )
        for row in db.select(query, *some):
            attempts[row["job"]].append(AttemptRow(**row))
    return attempts


def times_of(job: Job, attempts: Sequence[AttemptRow], now: float) -> Times:
    """Adds up a job's attempts. Time in which it was parked or paused is in neither figure."""
    end = job.ended or now
    with_lease = parked = 0.0
    for attempt in attempts:
        attempt_end = attempt.ended or end
        with_lease += attempt_end - attempt.started
        parked += attempt.parked_seconds + attempt.paused_seconds
        if attempt.paused_since:
            parked += attempt_end - attempt.paused_since
        if attempt.parked_since and job.state is not State.RUNNING:
            parked += attempt_end - attempt.parked_since
    last_with_a_row = attempts[-1].number if attempts else 0
    if job.started and job.attempts > last_with_a_row and job.state is not State.QUEUED:
        with_lease += end - job.started  # Release 46dd17f has run it, and writes no such rows.
    return Times(max(0, end - job.submitted - with_lease), max(0, with_lease - parked))


def where(db: Database, condition: str, *values: object) -> list[Job]:
    """Returns the jobs that match, by id. Other releases' stores have more or fewer columns."""
    jobs = []
    for row in db.select(f"{_JOBS} WHERE {condition}", *values):
        row["argv"], row["arguments"] = row["words"], row.get("task_arguments")
        row["kind"], row["state"] = Kind(row["kind"]), State(row["state"])
        row["simulated"], row["held"] = bool(row["simulated"]), bool(row["held"])
        jobs.append(Job._make(map(row.get, Job._fields)))
    # With ORDER BY, SQLite would read the whole table and not use the condition's index.
    return sorted(jobs, key=lambda job: job.id)
