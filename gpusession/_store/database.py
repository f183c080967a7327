"""The SQLite database: its format, its transactions and its errors."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from .._os.job_control import DeferredStop
from .folder import StateFolder, StoreError, open_private

if TYPE_CHECKING:
    import sqlite3

T = TypeVar("T")

#: Release 46dd17f refuses a higher version, so tables and columns are added under this one.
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
_ATTEMPTS = """
attempts (
    job INTEGER NOT NULL, number INTEGER NOT NULL,
    uuids TEXT NOT NULL, budget INTEGER NOT NULL, peak INTEGER,
    started REAL NOT NULL, ended REAL,
    parks INTEGER NOT NULL DEFAULT 0, parked_seconds REAL NOT NULL DEFAULT 0, parked_since REAL,
    paused_seconds REAL NOT NULL DEFAULT 0, paused_since REAL, load REAL,
    outcome TEXT, exit INTEGER, signal INTEGER, error TEXT,
    PRIMARY KEY (job, number)
)
"""
_PARTS = """
parts (
    batch INTEGER PRIMARY KEY, origin INTEGER NOT NULL,
    held INTEGER NOT NULL, precedence INTEGER NOT NULL
)
"""
_RETRIES = "retries (job INTEGER PRIMARY KEY, retry_of INTEGER NOT NULL)"
_NOTIFICATIONS = """
notifications (origin INTEGER PRIMARY KEY, command TEXT NOT NULL, sent REAL, error TEXT)
"""
_ADDED_TABLES = (_ATTEMPTS, _PARTS, _RETRIES, _NOTIFICATIONS)
#: What a store of release 46dd17f lacks.
_ADDITIONS = (
    "ALTER TABLE jobs ADD COLUMN error TEXT",
    "ALTER TABLE jobs ADD COLUMN load REAL",
    "ALTER TABLE jobs ADD COLUMN paused TEXT",
    "ALTER TABLE runs ADD COLUMN held INTEGER",
    "ALTER TABLE jobs ADD COLUMN task_arguments TEXT",
    *(f"CREATE TABLE {table}" for table in _ADDED_TABLES),
    "CREATE INDEX parts_by_origin ON parts (origin)",
    "CREATE INDEX retries_by_original ON retries (retry_of)",
    "ALTER TABLE runs ADD COLUMN load_figures TEXT",
    # A trigger also runs when that release, which knows nothing of attempts, prunes a job.
    "CREATE TRIGGER prune_attempts AFTER DELETE ON jobs "
    "BEGIN DELETE FROM attempts WHERE job = OLD.id; END",
    "CREATE TRIGGER prune_retries AFTER DELETE ON jobs "
    "BEGIN DELETE FROM retries WHERE job = OLD.id; END",
    # A supervisor of that release may already wait for a job when it is edited or held. It writes
    # no attempt, and gives its lease back if it finds that it has changed no row.
    "CREATE TRIGGER keep_edited_jobs_queued BEFORE UPDATE OF state ON jobs "
    "WHEN OLD.state = 'queued' AND NEW.state = 'running' "
    "AND EXISTS (SELECT 1 FROM parts WHERE batch = OLD.batch) "
    "AND NOT EXISTS (SELECT 1 FROM attempts WHERE job = OLD.id AND number = NEW.attempts) "
    "BEGIN SELECT RAISE(IGNORE); END",
)
#: These columns hold JSON, which can also carry a path or an argument that is not valid UTF-8.
_JSON = {
    *("label", "command", "words", "folder", "options", "gpus", "note", "parking", "error"),
    *("ledger", "after", "environment", "uuids", "task_arguments", "paused", "load_figures"),
}


class Database:
    """One open transaction. Only the modules of this package call its methods."""

    def __init__(self, cursor: sqlite3.Cursor) -> None:
        self._cursor = cursor

    def execute(self, query: str, *values: object) -> list[Any]:
        """Returns the rows as tuples, just as they are stored."""
        return self._cursor.execute(query, values).fetchall()

    def select(self, query: str, *values: object) -> list[dict[str, Any]]:
        """Returns the rows by the names of their columns, with JSON decoded."""
        cursor = self._cursor.execute(query, values)
        names = [column[0] for column in cursor.description]
        rows = [dict(zip(names, row, strict=True)) for row in cursor]
        for name in _JSON.intersection(names):
            for row in rows:
                if row[name] is not None:
                    row[name] = json.loads(row[name])
        return rows

    def has_column(self, table: str, column: str) -> bool:
        """A store that only release 46dd17f has written lacks some, and reading adds none."""
        return any(row[1] == column for row in self.execute(f"PRAGMA table_info({table})"))

    def insert(self, table: str, fields: Mapping[str, object]) -> int:
        """Returns the id of the new row."""
        placeholders = ", ".join("?" for _ in fields)
        query = f"INSERT INTO {table} ({', '.join(fields)}) VALUES ({placeholders})"
        return self._cursor.execute(query, _encoded(fields)).lastrowid or 0

    def update(self, table: str, fields: Mapping[str, object], where: str, *values: object) -> None:
        assignments = ", ".join(f"{name} = ?" for name in fields)
        query = f"UPDATE {table} SET {assignments} WHERE {where}"
        self._cursor.execute(query, [*_encoded(fields), *values])


class Store:
    """Runs transactions. Each opens the file anew, so that no connection crosses a fork."""

    def __init__(self, folder: StateFolder | None = None, *, timeout: float = 30) -> None:
        """*timeout* is how many seconds a transaction waits for another process's."""
        self.folder = folder or StateFolder()
        self._path = self.folder / _FILE
        self._timeout = timeout

    def exists(self) -> bool:
        return os.path.lexists(self._path)

    def inode(self) -> int | None:
        return os.stat(self._path).st_ino if self.exists() else None

    def read(self, work: Callable[[Database], T]) -> T:
        """Returns the result of *work*. A store that was never written reads as an empty one."""
        with self.folder.errors():
            # An empty file is about to get its tables. A reader that made them would be refused.
            if not self.exists() or os.path.getsize(self._path) == 0:
                return self._transact(":memory:", work, is_writing=True)
            self.folder.check_owner()
            return self._transact(self._path, work, is_writing=False)

    def write(self, work: Callable[[Database], T]) -> T:
        """Returns the result of *work*. By then all its changes are on the disk, or none is."""
        self.folder.prepare()
        with self.folder.errors():
            if not self.exists():
                open_private(self._path, os.O_RDWR).close()
            return self._transact(self._path, work, is_writing=True)

    def _transact(self, path: str, work: Callable[[Database], T], *, is_writing: bool) -> T:
        sqlite = load_sqlite()
        opened: list[Any] = []
        stop = DeferredStop()  # Stopped in here, we would hold up all of this user's jobs.
        try:
            try:
                stop.begin()
                # It gets no name before it is in the list, or a kept traceback could keep it open.
                opened.append(sqlite.connect(path, timeout=self._timeout, isolation_level=None))
                opened.append(cursor := opened[0].cursor())
                db = Database(cursor)
                # To delete the journal at each commit is slow, and a power cut could undo it.
                db.execute("PRAGMA journal_mode=PERSIST")
                db.execute("PRAGMA journal_size_limit=262144")
                db.execute("PRAGMA temp_store=MEMORY")
                db.execute("BEGIN IMMEDIATE" if is_writing else "BEGIN")
                self._prepare_tables(db, is_writing=is_writing)
                result = work(db)
                db.execute("COMMIT")
                return result
            finally:
                _close(opened, stop)
        except sqlite.OperationalError as error:
            problem = StoreError(
                f"The job store {self._path} cannot be used: {error}.",
                fix="Check that its disk has room and can be written, and that no stopped process "
                "of yours keeps it open.",
            )
            problem.is_transient = True
            raise problem from error
        except (sqlite.Error, json.JSONDecodeError) as error:
            raise self._damaged(error) from error
        finally:
            _close(opened, stop)  # Ctrl-C may have cut the first call short.

    def _prepare_tables(self, db: Database, *, is_writing: bool) -> None:
        [(version,)] = db.execute("PRAGMA user_version")
        if version > VERSION:
            raise StoreError(
                f"The job store {self._path} has format {version}, from a later release.",
                fix="Upgrade gpusession in this environment.",
            )
        tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
        if version == 0 and not tables:
            self._create_tables(db)
        elif not tables >= {"jobs", "batches", "runs"}:
            raise self._damaged("its tables are missing")
        if "attempts" in tables:
            return
        if is_writing:
            for statement in _ADDITIONS:
                db.execute(statement)
        else:  # Reading changes nothing, and so also works on a disk that cannot be written.
            for table in _ADDED_TABLES:
                db.execute(f"CREATE TEMPORARY TABLE {table}")

    def _create_tables(self, db: Database) -> None:
        for statement in _SCHEMA.split(";"):
            db.execute(statement)
        db.execute(f"PRAGMA user_version = {VERSION}")
        # If a damaged store was moved aside, new jobs must not take over its jobs' logs.
        logs = os.listdir(self.folder / "logs") if os.path.isdir(self.folder / "logs") else []
        taken = [int(name[:-4]) for name in logs if name[:-4].isdecimal()]
        db.execute("INSERT INTO sqlite_sequence VALUES ('jobs', ?)", max(taken, default=0))

    def _damaged(self, why: object) -> StoreError:
        return StoreError(
            f"The job store {self._path} cannot be used: {why}.",
            fix="It is damaged. Move it aside to start a new one; the logs are kept.",
        )


def load_sqlite(needed_by: str = "the job store") -> ModuleType:
    """Imports `sqlite3`, which a Python that was built without SQLite's headers lacks."""
    try:
        import sqlite3
    except ImportError as error:
        raise StoreError(
            f"This Python has no SQLite, which {needed_by} needs ({error}).",
            fix="Use another Python, or install SQLite's headers and build this one again.",
        ) from None
    return sqlite3


def _encoded(fields: Mapping[str, object]) -> list[object]:
    return [
        json.dumps(value) if name in _JSON and value is not None else value
        for name, value in fields.items()
    ]


def _close(opened: list[sqlite3.Connection | sqlite3.Cursor], stop: DeferredStop) -> None:
    """Closes the cursor first. If Ctrl-C has left it amid its rows, it keeps the file locked."""
    while opened:
        opened[-1].close()
        opened.pop()
    stop.end()
