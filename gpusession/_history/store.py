"""The SQLite database, and its format."""

import json
import os
import sqlite3
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .._os.job_control import DeferredStop
from .folder import StateFolder, StoreError, open_private

T = TypeVar("T")
Database = sqlite3.Connection

VERSION = 1
_FILE = "jobs.db"
_SCHEMA = """
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL,
    state TEXT NOT NULL,
    label TEXT, command TEXT, words TEXT, folder TEXT, options TEXT,
    batch INTEGER,
    submitted REAL NOT NULL, started REAL, ended REAL,
    attempts INTEGER NOT NULL DEFAULT 0,
    gpus TEXT, memory INTEGER, peak INTEGER,
    simulated INTEGER NOT NULL DEFAULT 0,
    exit INTEGER, signal INTEGER, cause TEXT, note TEXT,
    token TEXT, pid INTEGER, pid_started REAL,
    cancel_asked INTEGER NOT NULL DEFAULT 0,
    waited_for INTEGER NOT NULL DEFAULT 0,
    parks INTEGER NOT NULL DEFAULT 0, parking TEXT
);
CREATE INDEX jobs_by_end ON jobs (ended);
CREATE INDEX jobs_by_state ON jobs (state, batch);
CREATE INDEX jobs_by_batch ON jobs (batch, waited_for) WHERE batch IS NOT NULL;
CREATE TABLE batches (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    ledger TEXT NOT NULL, allocation TEXT NOT NULL,
    options TEXT NOT NULL,
    after TEXT NOT NULL, next INTEGER NOT NULL, max_running INTEGER, deadline REAL,
    place TEXT NOT NULL,
    umask INTEGER NOT NULL, environment TEXT NOT NULL
);
CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    job TEXT NOT NULL, arguments TEXT NOT NULL, ended REAL NOT NULL,
    outcome TEXT NOT NULL, budget INTEGER NOT NULL, peak INTEGER NOT NULL
);
CREATE INDEX runs_by_job ON runs (job);
CREATE INDEX runs_by_arguments ON runs (arguments);
CREATE INDEX runs_by_end ON runs (ended)
"""
#: These hold JSON, in which a path or an argument that is not valid UTF-8 can be written too.
_JSON = {
    *("label", "command", "words", "folder", "options", "gpus", "note", "parking"),
    *("ledger", "after", "environment"),
}


class Store:
    """It is opened for each transaction, so that no connection is ever carried across a fork."""

    def __init__(self, folder: StateFolder | None = None, *, patience: float = 30) -> None:
        self.folder = folder or StateFolder()
        self._path, self._patience = self.folder / _FILE, patience

    def exists(self) -> bool:
        return os.path.lexists(self._path)

    def inode(self) -> int | None:
        return os.stat(self._path).st_ino if self.exists() else None

    def read(self, work: Callable[[Database], T]) -> T:
        """A store that has never been written reads as an empty one."""
        with self.folder.errors():
            if not self.exists():
                return self._transact(":memory:", "BEGIN", work)
            self.folder.check_owner()
            return self._transact(self._path, "BEGIN", work)

    def write(self, work: Callable[[Database], T]) -> T:
        """All of *work* is on the disk when this returns, or none of it."""
        self.folder.prepare()
        with self.folder.errors():
            if not self.exists():
                open_private(self._path, os.O_RDWR).close()
            return self._transact(self._path, "BEGIN IMMEDIATE", work)

    def _transact(self, path: str, begin: str, work: Callable[[Database], T]) -> T:
        opened: list[Database] = []
        stop = DeferredStop()  # Stopped in here, we would hold up all of this user's jobs.
        try:
            try:
                stop.begin()
                opened.append(db := sqlite3.connect(path, self._patience, isolation_level=None))
                # To delete the journal at each commit is slow, and a power cut could undo it.
                db.executescript("PRAGMA journal_mode=PERSIST; PRAGMA journal_size_limit=262144")
                db.execute(begin)
                self._check_format(db)
                result = work(db)
                db.execute("COMMIT")
                return result
            finally:
                _close(opened, stop)
        except (sqlite3.Error, json.JSONDecodeError) as error:
            raise self._explained(error) from error
        finally:
            _close(opened, stop)  # Ctrl-C may have cut the first short.

    def _check_format(self, db: Database) -> None:
        [version] = db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise StoreError(
                f"The job store {self._path} has format {version}, from a later release.",
                fix="Upgrade gpusession in this environment.",
            )
        if version == 0:
            for statement in _SCHEMA.split(";"):
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {VERSION}")
            # If a damaged store was moved aside, new jobs must not take over its jobs' logs.
            logs = os.listdir(self.folder / "logs") if os.path.isdir(self.folder / "logs") else []
            taken = [int(name[:-4]) for name in logs if name[:-4].isdecimal()]
            db.execute("INSERT INTO sqlite_sequence VALUES ('jobs', ?)", [max(taken, default=0)])

    def _explained(self, error: Exception) -> StoreError:
        passing = any(word in str(error) for word in ("full", "locked", "readonly", "open", "I/O"))
        if "locked" in str(error):
            fix = "Another of your processes keeps it open. If that is stopped, resume or end it."
        elif passing:
            fix = "Check that its disk has room and can be written."
        else:
            fix = "It is damaged. Move it aside to start a new one; the logs are kept."
        problem = StoreError(f"The job store {self._path} cannot be used: {error}.", fix=fix)
        problem.passing = passing
        return problem


def select(db: Database, query: str, *values: object) -> list[dict[str, Any]]:
    cursor = db.execute(query, values)
    names = [column[0] for column in cursor.description]
    rows = [dict(zip(names, row, strict=True)) for row in cursor]
    for name in _JSON.intersection(names):
        for row in rows:
            row[name] = row[name] and json.loads(row[name])
    return rows


def insert(db: Database, table: str, fields: Mapping[str, object]) -> int:
    query = f"INSERT INTO {table} ({', '.join(fields)}) VALUES ({', '.join('?' * len(fields))})"
    return db.execute(query, _encoded(fields)).lastrowid or 0


def update(db: Database, fields: Mapping[str, object], where: str, *values: object) -> bool:
    """Change the jobs that match. False if none does."""
    query = f"UPDATE jobs SET {', '.join(f'{name} = ?' for name in fields)} WHERE {where}"
    return db.execute(query, [*_encoded(fields), *values]).rowcount > 0


def _encoded(fields: Mapping[str, object]) -> list[object]:
    return [
        json.dumps(value) if name in _JSON and value is not None else value
        for name, value in fields.items()
    ]


def _close(opened: list[Database], stop: DeferredStop) -> None:
    for db in opened:
        db.close()
    stop.end()
