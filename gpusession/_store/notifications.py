"""The `--notify` commands. Each belongs to an origin, which is all the jobs of one `submit`."""

import os
from typing import NamedTuple

from . import queues
from .database import Database, Store
from .folder import StateFolder, is_locked
from .jobs import IS_ACTIVE, IS_QUEUED, OF_ORIGIN
from .queues import Queue


class Pending(NamedTuple):
    """A command that has not yet run to its end."""

    origin: int
    command: str
    queue: Queue
    #: Whether every job of the origin has ended.
    is_due: bool


def add(db: Database, origin: int, command: str) -> None:
    db.insert("notifications", {"origin": origin, "command": command})


def mark_sent(db: Database, origin: int, error: str | None, now: float) -> None:
    db.update("notifications", {"sent": now, "error": error}, "origin = ? AND sent IS NULL", origin)


def pending(db: Database) -> list[Pending]:
    found = []
    for row in db.select("SELECT origin, command FROM notifications WHERE sent IS NULL"):
        origin = row["origin"]
        some_job = f"SELECT batch FROM jobs WHERE {OF_ORIGIN}"
        # An earlier release may have pruned all its jobs.
        for (batch,) in db.execute(f"{some_job} LIMIT 1", origin, origin):
            unfinished = f"{some_job} AND ({IS_QUEUED} OR {IS_ACTIVE}) LIMIT 1"
            is_due = not db.execute(unfinished, origin, origin)
            found.append(Pending(origin, row["command"], queues.batch(db, batch).queue, is_due))
    return found


def failed_since(db: Database, time: float) -> list[tuple[int, str]]:
    """Returns the error of each command that has failed, with the id of its first job."""
    found = []
    query = "SELECT origin, error FROM notifications WHERE error IS NOT NULL AND sent >= ?"
    for row in db.select(query, time):
        origin = row["origin"]
        [(id,)] = db.execute(f"SELECT MIN(id) FROM jobs WHERE {OF_ORIGIN}", origin, origin)
        found.append((id, row["error"]))
    return found


def lock_path(folder: StateFolder, origin: int) -> str:
    """The process that runs the command holds this lock."""
    return os.path.join(folder / "runners", f"{origin}.notify")


def unattended(store: Store) -> list[Pending]:
    """Returns the commands that are due, and that no process is running or about to run."""
    folder = store.folder
    with folder.errors():
        origins = {
            found.origin
            for found in store.read(pending)
            if found.is_due
            and not found.queue.has_runner(folder)
            and not is_locked(lock_path(folder, found.origin))
        }
    if not origins:
        return []
    # A runner may have sent it and ended since the first look.
    return [found for found in store.read(pending) if found.origin in origins]
