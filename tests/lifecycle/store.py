"""Reads a lab's store with sqlite3 alone.

A gpusession command would do more than read: it marks jobs as lost, and `wait` starts a runner.
"""

import json
import sqlite3
from contextlib import closing
from types import SimpleNamespace

ENDED = {"done", "failed", "cancelled", "timeout", "lost"}
_JSON_COLUMNS = {"error", "note", "uuids"}


def read_jobs(lab):
    """Returns the rows of `jobs` by id. Each has its rows of `attempts` in `attempt_rows`."""
    path = lab.state / "jobs.db"
    if not path.exists():
        return {}
    with closing(sqlite3.connect(path, timeout=30)) as db:
        db.row_factory = sqlite3.Row
        db.execute("BEGIN")  # Both tables are read as they were at one moment.
        if not db.execute("SELECT name FROM sqlite_master").fetchall():
            return {}
        jobs = {row["id"]: _decode(row) for row in db.execute("SELECT * FROM jobs ORDER BY id")}
        attempts = [_decode(row) for row in db.execute("SELECT * FROM attempts ORDER BY number")]
    for job in jobs.values():
        job.attempt_rows = [attempt for attempt in attempts if attempt.job == job.id]
    return jobs


def unsent_notifications(lab):
    with closing(sqlite3.connect(lab.state / "jobs.db", timeout=30)) as db:
        return db.execute("SELECT origin FROM notifications WHERE sent IS NULL").fetchall()


def _decode(row):
    fields = dict(row)
    for name in _JSON_COLUMNS.intersection(fields):
        fields[name] = json.loads(fields[name] or "null")
    return SimpleNamespace(**fields)
