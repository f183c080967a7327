"""Jobs in the store: reading them, noticing the lost, and pruning the old."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from ..errors import InvalidRequestError
from .folder import StateFolder, StoreError
from .store import Database, Store, select, update

LIVE = "state IN ('running', 'parked')"
_KEPT_DAYS = 90


class Job(NamedTuple):
    """One row. docs/store.md says what each field means."""

    id: int
    kind: str
    state: str
    label: str | None
    command: str | None
    words: list[str] | None
    folder: str | None
    options: dict[str, object] | None
    batch: int | None
    submitted: float
    started: float | None
    ended: float | None
    attempts: int
    gpus: list[int] | None
    memory: int | None
    peak: int | None
    simulated: int
    exit: int | None
    signal: int | None
    cause: str | None
    note: str | None
    token: str | None
    pid: int | None
    pid_started: float | None
    cancel_asked: int
    parks: int
    parking: dict[str, Any] | None


def where(db: Database, condition: str, *values: object) -> list[Job]:
    query = f"SELECT {', '.join(Job._fields)} FROM jobs WHERE {condition}"
    return sorted(Job(**row) for row in select(db, query, *values))


def by_ids(db: Database, ids: Iterable[int]) -> list[Job]:
    found = []
    for id in dict.fromkeys(ids):
        if not (rows := where(db, "id = ?", id) if 0 < id < 2**63 else []):
            raise InvalidRequestError(f"There is no job {id}.", fix="See `gpusession history`.")
        found += rows
    return found


def notice_lost(store: Store) -> dict[int, dict[str, object]]:
    """End the jobs whose processes have gone without a word. Gives the changes, by id.

    They hold even if the store cannot be written just now.
    """
    folder = store.folder
    with folder.errors():
        dead = [j for j in store.read(lambda db: where(db, LIVE)) if not folder.is_alive(j.token)]
    changes: dict[int, dict[str, object]] = {
        job.id: {
            "state": "cancelled" if job.cancel_asked else "lost",
            "ended": max(folder.last_seen(job.token), job.started or 0),
        }
        for job in dead
    }

    def end(db: Database) -> None:
        for job in dead:
            # It may have recorded its own end, and only then dropped its token.
            if not update(
                db, changes[job.id], f"id = ? AND token = ? AND {LIVE}", job.id, job.token
            ):
                del changes[job.id]

    with suppress(StoreError):
        if dead:
            store.write(end)
    return changes


def prune(db: Database, folder: StateFolder) -> None:
    """A little at each new job, so that it never takes long."""
    horizon = time.time() - _KEPT_DAYS * 86400
    old = db.execute("SELECT id, batch FROM jobs WHERE ended < ? LIMIT 2000", [horizon]).fetchall()
    for id, batch in old:
        db.execute("DELETE FROM jobs WHERE id = ?", [id])
        unused = "NOT EXISTS (SELECT 1 FROM jobs WHERE batch = ?1)"
        db.execute(f"DELETE FROM batches WHERE id = ?1 AND {unused}", [batch])
        with suppress(OSError):
            os.unlink(folder.log(id))
    old_runs = "SELECT id FROM runs WHERE ended < ? LIMIT 2000"
    db.execute(f"DELETE FROM runs WHERE id IN ({old_runs})", [horizon])
    if len(tokens := folder.tokens()) > 100:
        needed = {token for (token,) in db.execute(f"SELECT token FROM jobs WHERE {LIVE}")}
        for token in (name for name in tokens if name.removesuffix(".order") not in needed):
            with suppress(OSError):
                if time.time() - folder.last_seen(token) > 60 and not folder.is_alive(token):
                    os.unlink(os.path.join(folder / "live", token))
