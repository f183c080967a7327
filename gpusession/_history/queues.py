"""Submitted jobs that have yet to start, and whether a runner looks after them."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from .._os.descriptors import Descriptor
from .folder import StateFolder
from .store import Database, Store, select


class Queue(NamedTuple):
    """A user has one for each ledger, and for each job of a scheduler such as Slurm."""

    ledger: str
    allocation: str

    def file(self, folder: StateFolder, kind: str) -> str:
        name = hashlib.sha256(json.dumps(self).encode()).hexdigest()[:16]
        return os.path.join(folder / "runners", f"{name}.{kind}")

    def has_runner(self, folder: StateFolder) -> bool:
        with suppress(OSError), Descriptor(os.open, self.file(folder, "lock"), os.O_RDONLY) as lock:
            return lock.is_held()
        return False

    def wake_runner(self, folder: StateFolder) -> None:
        flags = os.O_RDWR | getattr(os, "O_NONBLOCK", 0)
        with suppress(OSError), Descriptor(os.open, self.file(folder, "fifo"), flags) as fifo:
            os.write(fifo.fd, b"!")


class Batch(NamedTuple):
    """The jobs of one `submit`, and all that they have in common but their environment."""

    id: int
    ledger: str
    allocation: str
    options: Mapping[str, Any]
    after: list[int]
    next: bool
    max_running: int | None
    deadline: float | None
    #: The same for batches that may go to the same GPUs.
    place: str

    @property
    def queue(self) -> Queue:
        return Queue(self.ledger, self.allocation)


class Backlog(NamedTuple):
    batch: int
    #: The id of its next job, and how many are queued.
    first: int
    queued: int


def backlogs(db: Database) -> list[Backlog]:
    query = "SELECT batch, MIN(id), COUNT(*) FROM jobs WHERE state = 'queued' GROUP BY batch"
    return [Backlog(*row) for row in db.execute(query) if row[0] is not None]


def batch(db: Database, id: int) -> Batch:
    return Batch(
        **select(db, f"SELECT {', '.join(Batch._fields)} FROM batches WHERE id = ?", id)[0]
    )


def surroundings(db: Database, batch_id: int) -> tuple[dict[str, str], int]:
    [row] = select(db, "SELECT environment, umask FROM batches WHERE id = ?", batch_id)
    return row["environment"], row["umask"]


def queued(store: Store) -> dict[Queue, int]:
    """How many jobs each queue has."""

    def count(db: Database) -> dict[Queue, int]:
        counts: dict[Queue, int] = {}
        for backlog in backlogs(db):
            queue = batch(db, backlog.batch).queue
            counts[queue] = counts.get(queue, 0) + backlog.queued
        return counts

    return store.read(count)


def stalled(store: Store) -> dict[Queue, int]:
    unattended = [queue for queue in queued(store) if not queue.has_runner(store.folder)]
    # A runner may have started its last job and ended since the first look.
    return {q: n for q, n in queued(store).items() if q in unattended} if unattended else {}


def describe_stall(queue: Queue, count: int) -> str:
    jobs = f"{count} queued job{'s' * (count != 1)}"
    if queue.allocation:
        return (
            f"The queue of {queue.allocation} has stalled with {jobs}. Inside it, "
            "`gpusession wait` starts them. If it has ended, use `submit --again` and `cancel`."
        )
    return f"Your queue has stalled with {jobs}. `gpusession wait` starts it again."


def sweep_tasks(folder: StateFolder) -> int:
    """The tasks that this user's live executors have still to start."""
    total = 0
    for token in folder.tokens():
        with suppress(OSError, ValueError):
            if token.endswith(".sweep") and folder.is_alive(token):
                with open(os.path.join(folder / "live", token), "rb") as file:
                    total += int(file.read(20))
    return total
