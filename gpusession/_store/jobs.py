"""Jobs and their attempts, as they are read from the store. docs/store.md describes each column."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._core.lifecycle import ACTIVE, Kind, State
from ..errors import InvalidRequestError
from .database import Database

IS_ACTIVE = "state IN ({})".format(", ".join(f"'{state}'" for state in sorted(ACTIVE)))
IS_QUEUED = f"state = '{State.QUEUED}'"
#: The note of a queued job begins with this if the machine, and not a lack of room, holds it up.
CANNOT_START = "It cannot start yet."
#: Old releases of SQLite take no more values in one query.
_MOST_VALUES = 999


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

    @property
    def key(self) -> JobKey:
        return JobKey(self.id, self.submitted)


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
    found = []
    for id in dict.fromkeys(ids):
        rows = where(db, "id = ?", id) if 0 < id < 2**63 else []
        if not rows:
            raise InvalidRequestError(f"There is no job {id}.", fix="See `gpusession history`.")
        found += rows
    return found


def since(db: Database, time: float) -> list[Job]:
    """Returns the jobs that had not ended by this Unix time."""
    return where(db, "ended IS NULL OR ended >= ?", time)


def unfinished_submitted(db: Database) -> list[Job]:
    return where(db, "ended IS NULL AND batch IS NOT NULL")


def with_a_launcher(db: Database) -> list[Job]:
    """Returns the jobs that depend on a live process: all unfinished ones but the job queue's."""
    return where(db, f"{IS_ACTIVE} OR ({IS_QUEUED} AND batch IS NULL)")


def with_a_checkpoint(db: Database) -> list[Job]:
    """Returns the jobs that a launcher has parked, or has begun to park."""
    return where(db, f"{IS_ACTIVE} AND parking IS NOT NULL")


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
    """Adds up a job's attempts. The time for which it was parked counts as neither figure."""
    end = job.ended or now
    with_lease = parked = 0.0
    for attempt in attempts:
        attempt_end = attempt.ended or end
        with_lease += attempt_end - attempt.started
        parked += attempt.parked_seconds
        if attempt.parked_since and job.state is not State.RUNNING:
            parked += attempt_end - attempt.parked_since
    last_with_a_row = attempts[-1].number if attempts else 0
    if job.started and job.attempts > last_with_a_row and job.state is not State.QUEUED:
        with_lease += end - job.started  # Release 46dd17f has run it, and writes no such rows.
    return Times(max(0, end - job.submitted - with_lease), max(0, with_lease - parked))


def where(db: Database, condition: str, *values: object) -> list[Job]:
    """Returns the jobs that match, by id. Other releases' stores have more or fewer columns."""
    jobs = []
    for row in db.select(f"SELECT * FROM jobs WHERE {condition}", *values):
        row["argv"] = row["words"]
        row["kind"], row["state"] = Kind(row["kind"]), State(row["state"])
        row["simulated"] = bool(row["simulated"])
        jobs.append(Job._make(map(row.get, Job._fields)))
    # With ORDER BY, SQLite would read the whole table and not use the condition's index.
    return sorted(jobs, key=lambda job: job.id)
