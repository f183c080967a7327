"""Writing one job into the history. A failure to do so is said once, and fails no job."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from .._caps import console
from .folder import StateFolder, StoreError, Token
from .jobs import prune, where
from .needs import Lesson, remember
from .store import Database, Store, insert, update

_failures = itertools.count()


class Record:
    def __init__(
        self, home: StateFolder | None = None, id: int | None = None, /, **fields: Any
    ) -> None:
        self.id, self.fields = id, fields
        self.token: Token | None = None
        #: What it has shown of its need for memory. It is written with the next change.
        self.lesson: Lesson | None = None
        self._folder = home

    @property
    def folder(self) -> StateFolder:
        self._folder = self._folder or StateFolder()
        return self._folder

    def take_token(self) -> Token | None:
        with tolerated():
            self.token = self.token or Token(self.folder, "job")
            self.fields["token"] = self.token.name
        return self.token

    def save(self, **fields: Any) -> bool:
        """Record that it has not ended. True if its owner has asked to cancel it."""
        self.fields.setdefault("state", "running")
        self.fields |= fields
        with tolerated():
            if self.take_token():
                return self._commit(self.write)
        return False

    def touch(self) -> None:
        if self.token:
            self.token.touch()

    def cancelled_at(self) -> float:
        """Infinity unless its owner has asked to cancel it."""
        with suppress(StoreError):
            found = Store(self.folder, patience=0).read(lambda db: where(db, "id = ?", self.id))
            return next((job.cancel_asked for job in found), 0) or math.inf
        return math.inf

    def finish(self, state: str, **fields: Any) -> None:
        self.fields |= {"state": state, "ended": time.time(), **fields}
        finish_all([self])

    def teach_now(self) -> None:
        """Before the lease ends, so that the waiters which that wakes are sized by it."""
        lesson, self.lesson = self.lesson, None
        with suppress(StoreError):  # It is said when the job itself cannot be recorded.
            if lesson:
                Store(self.folder, patience=5).write(lambda db: remember(db, lesson))

    def write(self, db: Database) -> bool:
        asked = False
        if self.lesson:
            remember(db, self.lesson)
        if self.id is not None:
            query = "SELECT cancel_asked FROM jobs WHERE id = ? AND token = ?"
            row = db.execute(query, [self.id, self.fields.get("token")]).fetchone()
            asked = bool(row and row[0])
            if asked and self.fields["state"] not in ("running", "parked"):
                self.fields |= {"state": "cancelled", "cause": None, "ended": time.time()}
            if row and update(db, self.fields, "id = ?", self.id):
                return asked
        if "kind" in self.fields:
            self.id = insert(db, "jobs", self.fields)
            prune(db, self.folder)
        return asked

    def _commit(self, work: Callable[[Database], bool]) -> bool:
        return Store(self.folder, patience=5).write(work)


def finish_all(records: Sequence[Record]) -> None:
    try:
        with tolerated():
            records[0]._commit(lambda db: any([record.write(db) for record in records]))  # noqa: C419
    finally:
        for record in records:
            if record.token:
                record.token.close()


def process_fields(pid: int) -> dict[str, object]:
    """With its time of start, a PID names the same process for good."""
    import psutil

    try:
        return {"pid": pid, "pid_started": psutil.Process(pid).create_time()}
    except psutil.Error:
        return {}


def exit_fields(code: int) -> dict[str, int | None]:
    return {"exit": None, "signal": -code} if code < 0 else {"exit": code, "signal": None}


@contextmanager
def tolerated() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if next(_failures) == 0:
            console.say(f"this job may be missing from `gpusession history`. {error}")
