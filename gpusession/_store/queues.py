"""Job queues and their batches, and whether a runner looks after them."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .._os.descriptors import Descriptor
from .database import Database, Store
from .folder import StateFolder, is_locked
from .jobs import IS_ACTIVE, IS_QUEUED, OF_ORIGIN, JobKey

#: The runner of every release holds the first lock. Today's holds the second as well.
SHARED_LOCK, OWN_LOCK = "lock", "lock2"
_OF_A_PART = ("origin", "held", "precedence")


class Queue(NamedTuple):
    """A user has one job queue for each ledger, and for each job of a scheduler such as Slurm."""

    ledger: str
    allocation: str

    def file(self, folder: StateFolder, kind: str) -> str:
        name = hashlib.sha256(json.dumps(self).encode()).hexdigest()[:16]
        return os.path.join(folder / "runners", f"{name}.{kind}")

    def has_runner(self, folder: StateFolder) -> bool:
        with suppress(OSError):
            return any(is_locked(self.file(folder, kind)) for kind in (SHARED_LOCK, OWN_LOCK))
        return False

    def wake_runner(self, folder: StateFolder) -> None:
        flags = os.O_RDWR | getattr(os, "O_NONBLOCK", 0)
        with suppress(OSError), Descriptor(os.open, self.file(folder, "fifo"), flags) as fifo:
            os.write(fifo.fd, b"!")


class Batch(NamedTuple):
    """All that some jobs of one `submit` have in common, but their environment.

    A batch never changes. An edit moves its jobs to a new batch, which is a *part* of the same
    origin. So are the batches after the first, if a `retry` needs several.
    """

    id: int
    ledger: str
    allocation: str
    options: Mapping[str, Any]
    after: Sequence[int]
    next: bool
    max_running: int | None
    deadline: float | None
    #: The same for batches that may go to the same GPUs.
    place: str
    #: The id of the first batch of its `submit` or `retry`. A new batch with 0 is its own origin.
    origin: int = 0
    held: bool = False
    #: Of the batches that are to go next, the highest goes first. For a new batch, 0 is its id.
    precedence: int = 0

    @property
    def queue(self) -> Queue:
        return Queue(self.ledger, self.allocation)


def add_batch(db: Database, new: Batch, environment: Mapping[str, str], umask: int) -> int:
    """Returns the id that the batch is given, whatever id it comes with."""
    fields = new._asdict() | {"id": None, "environment": environment, "umask": umask}
    part = {name: fields.pop(name) for name in _OF_A_PART}
    id = db.insert("batches", fields)
    if new.origin:
        db.insert("parts", part | {"batch": id, "precedence": new.precedence or id})
    return id


def add_part(db: Database, new: Batch, like: int) -> int:
    """Like `add_batch`, with the environment and the umask of another batch."""
    id = add_batch(db, new, {}, 0)
    other = "(SELECT environment, umask FROM batches WHERE id = ?)"
    db.execute(f"UPDATE batches SET (environment, umask) = {other} WHERE id = ?", like, id)
    return id


def lowest_max_running(db: Database, ids: Collection[int | None]) -> int | None:
    """Returns the lowest `--max-running` of these batches, if any of them has one."""
    limits = db.execute("SELECT id, max_running FROM batches WHERE max_running IS NOT NULL")
    return min((limit for id, limit in limits if id in ids), default=None)


def batch(db: Database, id: int) -> Batch:
    query = (
        f"SELECT {', '.join(Batch._fields)} FROM batches LEFT JOIN parts ON batch = id WHERE id = ?"
    )
    [row] = db.select(query, id)
    if row["origin"] is None:
        row |= {"origin": id, "held": False, "precedence": id}
    return Batch(**row)


def one_of_each_kind(db: Database, ids: Collection[int]) -> list[Batch]:
    """Returns one of these batches for each queue, set of options and environment among them."""
    if not ids:
        return []
    rows = db.execute(
        "SELECT id, ledger, allocation, options, environment FROM batches WHERE id BETWEEN ? AND ?",
        min(ids),
        max(ids),
    )
    kinds = {tuple(kind): id for id, *kind in rows if id in ids}
    return [batch(db, id) for id in kinds.values()]


def environment_and_umask(db: Database, batch_id: int) -> tuple[dict[str, str], int]:
    [row] = db.select("SELECT environment, umask FROM batches WHERE id = ?", batch_id)
    return row["environment"], row["umask"]


def next_jobs(db: Database) -> dict[int, int]:
    """Returns the id of the first queued job of each batch that has one, by the batch's id."""
    query = f"SELECT batch, MIN(id) FROM jobs WHERE {IS_QUEUED} AND batch GROUP BY batch"
    return dict(db.execute(query))


def active_counts(db: Database) -> dict[int, int]:
    """Returns how many jobs of each batch are running or parked, by the batch's id."""
    query = f"SELECT batch, COUNT(*) FROM jobs WHERE {IS_ACTIVE} AND batch GROUP BY batch"
    return dict(db.execute(query))


def may_start_a_job(db: Database, batch_id: int) -> bool:
    """Returns whether neither a hold nor `--max-running` keeps the batch's next job back."""
    found = batch(db, batch_id)
    if found.held or found.max_running is None:
        return not found.held
    query = f"SELECT COUNT(*) FROM jobs WHERE {IS_ACTIVE} AND {OF_ORIGIN}"
    [(running,)] = db.execute(query, found.origin, found.origin)
    return bool(running < found.max_running)


def never_started(db: Database, batch_id: int, limit: int = -1) -> list[JobKey]:
    """Returns the batch's queued jobs, but for those that wait for another attempt."""
    query = f"SELECT id, submitted FROM jobs WHERE {IS_QUEUED} AND batch = ? AND attempts = 0"
    return [JobKey(*row) for row in db.execute(f"{query} LIMIT ?", batch_id, limit)]


def not_waited_for(db: Database, queue: Queue, but_token: str) -> list[int]:
    """Returns the ids of the queue's jobs that neither `wait` nor `cancel` has covered."""
    query = (
        "SELECT jobs.id, ledger, allocation FROM jobs JOIN batches ON batches.id = batch "
        "WHERE batch IS NOT NULL AND NOT waited_for AND token IS NOT ?"
    )
    rows = db.select(query, but_token)
    return sorted(row["id"] for row in rows if Queue(row["ledger"], row["allocation"]) == queue)


def queued_counts(db: Database) -> dict[Queue, int]:
    """Returns how many queued jobs each queue has."""
    query = (
        "SELECT ledger, allocation, COUNT(*) AS count FROM jobs JOIN batches ON batches.id = batch "
        f"WHERE {IS_QUEUED} GROUP BY ledger, allocation"
    )
    return {Queue(row["ledger"], row["allocation"]): row["count"] for row in db.select(query)}


def stalled(store: Store) -> dict[Queue, int]:
    """Returns the queues that have queued jobs and no runner, each with its number of jobs."""
    unattended = [q for q in store.read(queued_counts) if not q.has_runner(store.folder)]
    if not unattended:
        return {}
    # A runner may have seen its last job out and ended since the first look.
    return {queue: n for queue, n in store.read(queued_counts).items() if queue in unattended}
