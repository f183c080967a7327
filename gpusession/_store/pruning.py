"""Deleting what is old."""

import os
import time
from contextlib import suppress

from . import jobs
from .database import Database
from .folder import StateFolder

_KEPT_DAYS = 90
#: It is called for each new job, and must never take long.
_MOST_AT_ONCE = 2000


def prune(db: Database, folder: StateFolder) -> None:
    horizon = time.time() - _KEPT_DAYS * 86400
    old_jobs = (
        "SELECT id, COALESCE(origin, batch) FROM jobs LEFT JOIN parts USING (batch) "
        "WHERE ended < ? LIMIT ?"
    )
    origins = set()
    for id, origin in db.execute(old_jobs, horizon, _MOST_AT_ONCE):
        db.execute("DELETE FROM jobs WHERE id = ?", id)
        origins.add(origin)
        with suppress(OSError):
            os.unlink(folder.log(id))
    for origin in origins - {None}:
        _prune_batches(db, origin)
    old_runs = "SELECT id FROM runs WHERE ended < ? LIMIT ?"
    db.execute(f"DELETE FROM runs WHERE id IN ({old_runs})", horizon, _MOST_AT_ONCE)
    _prune_tokens(db, folder)


def _prune_batches(db: Database, origin: int) -> None:
    """Deletes all that is kept of a `submit`, if the last of its jobs has gone."""
    if db.execute(f"SELECT 1 FROM jobs WHERE {jobs.OF_ORIGIN} LIMIT 1", origin, origin):
        return
    db.execute("DELETE FROM batches WHERE id IN (SELECT batch FROM parts WHERE origin = ?)", origin)
    db.execute("DELETE FROM batches WHERE id = ?", origin)
    db.execute("DELETE FROM parts WHERE origin = ?", origin)
    db.execute("DELETE FROM notifications WHERE origin = ?", origin)


def _prune_tokens(db: Database, folder: StateFolder) -> None:
    """Deletes the files that killed processes have left in `live/`."""
    names = folder.tokens()
    if len(names) <= 100:
        return
    needed = {job.token for job in jobs.with_a_launcher(db)}
    for name in names:
        if name.removesuffix(".order") not in needed:
            with suppress(OSError):
                if time.time() - folder.last_seen(name) > 60 and not folder.is_alive(name):
                    os.unlink(folder.token_path(name))
