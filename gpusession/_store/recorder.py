"""The one way in which a launcher or a session writes its job into the store."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from .._boot._gpusession_reports import JOB_ID_VARIABLE
from .._caps import console
from .._core import lifecycle
from .._core.lifecycle import Conclusion, Ending, Finish, State
from . import jobs, memory_samples, queues, transitions
from .database import Database, Store
from .folder import StateFolder, StoreError, Token
from .jobs import Job, JobKey, LeaseFigures
from .memory_samples import MemorySample
from .pruning import prune
from .transitions import NewJob

Change = Callable[[Database, JobKey], object]

_failures = itertools.count()


class Recorder:
    """Records one job that this process has made, and holds its token.

    A store that cannot be used fails no such job. That is said once, and the changes are kept and
    written with the next one. If the store has been replaced, the job's whole past is written anew.
    """

    def __init__(self, job: NewJob | Job, folder: StateFolder | None = None) -> None:
        self.kind = job.kind
        #: None until the job is in the store.
        self.key = job.key if isinstance(job, Job) else None
        self.token: Token | None = None
        self.token_name = job.token if isinstance(job, Job) else None
        self._new = job if isinstance(job, NewJob) else None
        self._folder = folder
        #: All that has happened to the job, in order, and how much of that the store has got.
        self._changes: list[Change] = []
        self._written = 0
        self._conclusion: Conclusion | None = None
        self._lock = threading.RLock()  # A job is parked by a thread of its own.

    @property
    def folder(self) -> StateFolder:
        self._folder = self._folder or StateFolder()
        return self._folder

    def start_attempt(
        self, lease: LeaseFigures, pid: int | None = None, at: float | None = None
    ) -> bool:
        """Returns False if the job must not start, since it was cancelled or edited meanwhile."""
        may_start = True
        with self._tolerating():
            self._take_token()
        token, now = self.token_name, at or time.time()
        process = _process_change(pid) if pid else None

        def start(db: Database, key: JobKey) -> None:
            nonlocal may_start
            may_start = self._is_due(db, key) and transitions.start_attempt(
                db, key, token, lease, now
            )
            if may_start and process:
                process(db, key)

        self._record(start)
        return may_start

    def withdraw_attempt(self) -> None:
        self._record(transitions.withdraw_attempt)

    def note_process(self, pid: int) -> None:
        self._record(_process_change(pid), is_essential=False)

    def note_figures(self, lease: LeaseFigures) -> None:
        """Updates the peak, in case the job is lost. It is not kept if it cannot be written."""
        with suppress(StoreError):
            self._write_now(lambda db, key: transitions.note_figures(db, key, lease), timeout=0.2)

    def set_note(self, note: str) -> None:
        self._record(
            lambda db, key: transitions.set_note(db, key, note, if_in=State.RUNNING),
            is_essential=False,
        )

    def note_checkpoint(self, parking: Mapping[str, object]) -> None:
        """Raises `StoreError` if this cannot be written at once."""
        self._write_now(lambda db, key: transitions.note_checkpoint(db, key, parking), timeout=1)

    def park(self, note: str | None, parking: Mapping[str, object] | None = None) -> None:
        """With *parking*, it raises `StoreError` if this cannot be written at once."""
        now = time.time()

        def park(db: Database, key: JobKey) -> None:
            if parking:
                transitions.note_checkpoint(db, key, parking)
            transitions.park(db, key, note, now)

        if parking:
            self._write_now(park, timeout=1)
        else:
            self._record(park, is_essential=False)

    def unpark(self, note: str | None = None, *, was_refused: bool = False) -> None:
        now = time.time()
        self._record(
            lambda db, key: transitions.unpark(db, key, note, now, was_refused=was_refused),
            is_essential=False,
        )

    def pause(self, whom: str, processes: Sequence[tuple[int, float | None]]) -> bool:
        """Returns False if the job has been cancelled, and so must be left to run its handlers."""
        may_pause, now = True, time.time()

        def pause(db: Database, key: JobKey) -> None:
            nonlocal may_pause
            may_pause = transitions.pause(db, key, whom, processes, now)

        self._record(pause, is_essential=False)
        return may_pause

    def unpause(self) -> None:
        now = time.time()
        self._record(lambda db, key: transitions.unpause(db, key, now), is_essential=False)

    def touch(self) -> None:
        if self.token:
            self.folder.touch(self.token.name)

    def cancel_requested_at(self) -> float | None:
        """Returns the Unix time at which `gpusession cancel` has covered the job, if it has."""
        if key := self.key:
            with suppress(StoreError):
                job = Store(self.folder, timeout=0.2).read(lambda db: jobs.get(db, key))
                return job.cancel_asked if job and job.cancel_asked else None
        return None

    def conclude(
        self, ending: Ending, lease: LeaseFigures | None = None, sample: MemorySample | None = None
    ) -> Conclusion:
        """Records the end of an attempt or of a wait, and returns what becomes of the job."""
        self.conclude_later(ending, lease, sample)
        write_together([self])
        assert self._conclusion is not None
        return self._conclusion

    def conclude_later(
        self, ending: Ending, lease: LeaseFigures | None = None, sample: MemorySample | None = None
    ) -> None:
        """Like `conclude`, but it leaves the writing to `write_together`."""
        now = time.time()

        def conclude(db: Database, key: JobKey) -> None:
            if sample:
                memory_samples.add(db, sample)
            self._conclusion = transitions.conclude(db, key, ending, lease, now)

        self._conclusion = lifecycle.conclude(ending)  # This stands if the store cannot be used.
        self._changes.append(conclude)

    def start_attempt_later(self, lease: LeaseFigures, at: float) -> None:
        """For an attempt that is over already, and so needs no token."""
        self._changes.append(lambda db, key: transitions.start_attempt(db, key, None, lease, at))

    def _is_due(self, db: Database, key: JobKey) -> bool:
        return True

    def _take_token(self) -> None:
        if self.token is None:
            self.token = Token(self.folder, "job")
            self.token_name = self.token.name

    def _drop_token(self) -> None:
        if self.token and isinstance(self._conclusion, Finish):
            self.token.close()

    def _record(self, change: Change, *, is_essential: bool = True) -> None:
        with self._lock:
            self._changes.append(change)
            if self.token_name:  # With no token, a job that is in the store would look lost.
                with self._tolerating() if is_essential else tolerated():
                    self._flush([self])

    def _write_now(self, change: Change, timeout: float) -> None:
        """Writes the change after any that are waiting, or raises. It is not kept for later."""
        if self.key is None:
            return

        def write(db: Database) -> int:
            count = self._apply(db)
            assert self.key is not None
            change(db, self.key)
            return count

        with self._lock:
            self._written = Store(self.folder, timeout=timeout).write(write)

    def _apply(self, db: Database) -> int:
        """Makes the changes that the store lacks, and returns how many there are in all."""
        start = self._written
        if self._new and (self.key is None or jobs.get(db, self.key) is None):
            self.key, self._written, start = transitions.add(db, self._new), 0, 0
        assert self.key is not None
        changes = list(self._changes)
        for change in changes[start:]:
            change(db, self.key)
        return len(changes)

    def _flush(self, recorders: Sequence["Recorder"]) -> None:
        """Writes the changes of these recorders, which share this one's store, all or none."""
        keys = [recorder.key for recorder in recorders]

        def write(db: Database) -> list[int]:
            if None in keys:
                prune(db, self.folder)
            return [recorder._apply(db) for recorder in recorders]

        try:
            counts = Store(self.folder, timeout=5).write(write)
        except StoreError:
            for recorder, key in zip(recorders, keys, strict=True):
                recorder.key = key
            raise
        for recorder, count in zip(recorders, counts, strict=True):
            recorder._written = count

    def _flush_end(self, recorders: Sequence["Recorder"]) -> None:
        with tolerated():
            self._flush(recorders)

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        with tolerated():
            yield


class SubmittedJobRecorder(Recorder):
    """Records a submitted job. The store is all that keeps such a job from running twice.

    So an attempt starts only once that is on the disk, and its end is tried for a whole day.
    """

    def __init__(self, job: Job, folder: StateFolder) -> None:
        super().__init__(job, folder)
        self._batch = job.batch or 0

    def _is_due(self, db: Database, key: JobKey) -> bool:
        """If the job was edited during the wait, its lease is for what it no longer asks for."""
        job = jobs.get(db, key)
        is_unchanged = job is not None and job.batch == self._batch
        return is_unchanged and queues.may_start_a_job(db, self._batch)

    def _flush_end(self, recorders: Sequence[Recorder]) -> None:
        # The lease has ended, so waiting for room on the disk keeps nobody from a GPU.
        deadline = time.monotonic() + 86400
        while True:
            try:
                self._flush(recorders)
                return
            except StoreError as error:
                is_hopeless = not error.is_transient or not Store(self.folder).exists()
                if is_hopeless or time.monotonic() > deadline:
                    raise
            time.sleep(2)

    def _drop_token(self) -> None:
        if self.token:  # Another supervisor makes the next attempt, with a token of its own.
            self.token.close()

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        yield  # A `StoreError` reaches the supervisor, which then leaves the job queued.


def write_together(recorders: Sequence[Recorder]) -> None:
    """Writes the ends of several jobs in one transaction."""
    if not recorders:
        return
    try:
        recorders[0]._flush_end(recorders)
    finally:
        for recorder in recorders:
            recorder._drop_token()


def note_own_arguments(text: str) -> None:
    """Lets a task say what tells it from the others, if that is known only once it runs."""
    if id := os.environ.get(JOB_ID_VARIABLE):
        with suppress(StoreError):
            Store(timeout=1).write(lambda db: transitions.note_arguments(db, int(id), text))


@contextmanager
def tolerated() -> Iterator[None]:
    """Keeps a failure to record a job from failing the job. A process reports it only once."""
    try:
        yield
    except Exception as error:
        if next(_failures) == 0:
            console.say(f"this job may be missing from `gpusession history`. {error}")


def _process_change(pid: int) -> Change:
    from .._os.process_tree import start_time

    started = start_time(pid)

    def note(db: Database, key: JobKey) -> None:
        if started is not None:
            transitions.note_process(db, key, pid, started)

    return note
