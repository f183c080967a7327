"""The usage file as a whole: its place, its format, its transactions and its errors."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from .._gpu.simulation import SIMULATE_VARIABLE
from .._os.job_control import DeferredStop
from .._store.database import load_sqlite
from ..errors import GpuSessionError, InvalidRequestError
from .output_file import READABLE_BY_ALL

if TYPE_CHECKING:
    from sqlite3 import Connection

T = TypeVar("T")

USAGE_VARIABLE = "GPUSESSION_USAGE"
VERSION = 1
#: SQLite's mark of whose file it is: "GPUu".
_APPLICATION_ID = 0x47505575
#: Seconds for which a transaction waits for another process's.
_TIMEOUT = 10
_SCHEMA = """
CREATE TABLE gpus (
    id INTEGER PRIMARY KEY, uuid TEXT NOT NULL UNIQUE, number INTEGER NOT NULL, name TEXT NOT NULL
);
CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);
CREATE TABLE periods (
    id INTEGER PRIMARY KEY, start REAL NOT NULL UNIQUE, end REAL NOT NULL, sampled REAL NOT NULL
);
CREATE TABLE readings (
    period INTEGER, gpu INTEGER, seconds REAL NOT NULL, PRIMARY KEY (period, gpu)
) WITHOUT ROWID;
CREATE TABLE holdings (
    period INTEGER, gpu INTEGER, user INTEGER,
    leased REAL NOT NULL, idle REAL NOT NULL, unleased REAL NOT NULL,
    used REAL NOT NULL, measured REAL NOT NULL,
    PRIMARY KEY (period, gpu, user)
) WITHOUT ROWID;
CREATE TABLE waits (
    period INTEGER, user INTEGER, seconds REAL NOT NULL, PRIMARY KEY (period, user)
) WITHOUT ROWID
"""


class UsageFileError(GpuSessionError):
    """The usage file cannot be used."""


class PassingFileError(UsageFileError):
    """The usage file cannot be used for now, as when its disk is full."""


class UsageFile:
    """Runs transactions. Each opens the file anew, so it may be moved away at any time.

    It has a rollback journal, since a write-ahead log would need readers to write beside it.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = Path(os.path.realpath(path or _location()))
        self._journal = Path(f"{self.path}-journal")
        self._sqlite = load_sqlite("the usage file")

    def write(self, work: Callable[[Connection], T]) -> T:
        """Return the result of *work*. By then all its changes are on the disk, or none is."""
        self._prepare_to_write()
        try:
            return self._transact(self.path, work, is_writing=True)
        except self._sqlite.OperationalError as error:
            raise self._passing(error) from error

    def read(self, work: Callable[[Connection], T]) -> T:
        """Return the result of *work*. It needs no right to write."""
        self._check_readable()
        try:
            try:
                return self._transact(self.path, work, is_writing=False)
            except self._sqlite.OperationalError:
                if not self._journal.exists():
                    raise
                return self._read_copy(work)
        except self._sqlite.OperationalError as error:
            raise self._passing(error) from error

    def _read_copy(self, work: Callable[[Connection], T]) -> T:
        """Read a file whose monitor was killed in mid-write. Only a writer can roll that back."""
        with tempfile.TemporaryDirectory() as folder, suppress(FileNotFoundError):
            copy, journal = Path(folder, "copy"), self._journal.read_bytes()
            shutil.copyfile(self.path, copy)
            if journal == self._journal.read_bytes():
                Path(f"{copy}-journal").write_bytes(journal)
                return self._transact(copy, work, is_writing=False)
        # A new monitor has rolled it back in the meantime.
        return self._transact(self.path, work, is_writing=False)

    def _transact(self, path: Path, work: Callable[[Connection], T], *, is_writing: bool) -> T:
        stop = DeferredStop()  # A reader that was stopped in here would hold up the monitor.
        stop.begin()
        try:
            # With this mode SQLite makes no file, and reads one that it may not write.
            uri = f"{path.as_uri()}?mode=rw"
            db = self._sqlite.connect(uri, timeout=_TIMEOUT, isolation_level=None, uri=True)
            with closing(db):
                db.execute("PRAGMA temp_store=MEMORY")
                db.execute("BEGIN IMMEDIATE" if is_writing else "BEGIN")
                self._prepare_tables(db, is_writing=is_writing)
                result = work(db)
                db.execute("COMMIT")
                return result
        except self._sqlite.OperationalError:
            raise
        except self._sqlite.DatabaseError as error:
            raise UsageFileError(
                f"The usage file {self.path} is damaged: {error}.",
                fix="Move it aside, and the monitor starts a new one.",
            ) from error
        finally:
            stop.end()

    def _prepare_tables(self, db: Connection, *, is_writing: bool) -> None:
        [(application,)] = db.execute("PRAGMA application_id")
        [(version,)] = db.execute("PRAGMA user_version")
        [(tables,)] = db.execute("SELECT count(*) FROM sqlite_master")
        if not tables and not is_writing:
            raise self._no_samples("is empty")
        if not tables:
            for statement in _SCHEMA.split(";"):
                db.execute(statement)
            db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {VERSION}")
        elif application != _APPLICATION_ID:
            raise UsageFileError(
                f"{self.path} is a database of another kind, not a usage file.",
                fix=f"Set {USAGE_VARIABLE} to another path.",
            )
        elif version > VERSION:
            raise UsageFileError(
                f"The usage file {self.path} has format {version}, from a later release.",
                fix="Upgrade gpusession in this environment.",
            )

    def _prepare_to_write(self) -> None:
        try:
            _create_for_all(self.path)
        except (PermissionError, NotADirectoryError) as error:
            raise self._not_writable(error.strerror) from error
        except OSError as error:
            raise self._passing(error.strerror) from error
        self._check_is_file()
        if not os.access(self.path, os.W_OK):
            raise self._not_writable("this user may not write it")
        if not os.access(self.path.parent, os.W_OK):
            raise self._not_writable("this user may not make its journal in that folder")

    def _check_readable(self) -> None:
        try:
            self.path.stat()
            self._check_is_file()
            self.path.open("rb").close()
        except FileNotFoundError:
            raise self._no_samples("does not exist") from None
        except OSError as error:
            raise UsageFileError(
                f"The usage file {self.path} cannot be read: {error.strerror}.",
                fix="Ask its owner to let everyone read it, and enter its folder.",
            ) from error

    def _check_is_file(self) -> None:
        if not self.path.is_file():
            raise UsageFileError(
                f"{self.path} is not a plain file.",
                fix=f"Set {USAGE_VARIABLE} to the path of a file, such as FOLDER/usage.db.",
            )

    def _no_samples(self, why: str) -> UsageFileError:
        return UsageFileError(
            f"There are no samples: {self.path} {why}.",
            fix=f"Run `gpusession monitor`, or set {USAGE_VARIABLE} to the file that it writes.",
        )

    def _not_writable(self, why: object) -> UsageFileError:
        return UsageFileError(
            f"The usage file {self.path} cannot be written: {why}.",
            fix=f"Give its folder to the monitor's user, or set {USAGE_VARIABLE} to another path.",
        )

    def _passing(self, why: object) -> PassingFileError:
        return PassingFileError(
            f"The usage file {self.path} cannot be used: {why}.",
            fix="Check that its disk has room, and that no other program keeps it locked.",
        )


def _location() -> Path:
    if given := os.environ.get(USAGE_VARIABLE):
        return Path(os.path.expanduser(given))
    if os.environ.get(SIMULATE_VARIABLE):
        raise InvalidRequestError(
            "Simulated GPUs do not belong in this machine's usage file.",
            fix=f"Set {USAGE_VARIABLE} to a file of their own, or unset {SIMULATE_VARIABLE}.",
        )
    if sys.platform == "win32":
        shared = os.environ.get("PROGRAMDATA") or r"C:\ProgramData"
        return Path(shared, "gpusession-usage", "usage.db")
    return Path("/var/lib/gpusession/usage.db")


def _create_for_all(path: Path) -> None:
    """Make the file and its folders, if they are missing, so that all can read them."""
    umask = os.umask(0o022)
    try:
        with suppress(FileExistsError):  # If a file is in the way, the next call says so.
            path.parent.mkdir(parents=True)
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, READABLE_BY_ALL))
    finally:
        os.umask(umask)
