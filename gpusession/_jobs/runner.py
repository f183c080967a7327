"""The process behind a queue. It forks a supervisor for each job that is to stand in line.

It keeps nothing that is not in the store, so it can be killed at any moment and started again.
"""

import json
import math
import os
import select
import signal
import sys
import time
import traceback
from contextlib import suppress

from .._core.backlog import Candidate, rank, to_stand_in_line
from .._core.durations import parse_duration, show_duration
from .._core.sizes import is_auto, parse_mem
from .._history import jobs, queues
from .._history.folder import StateFolder, StoreError
from .._history.queues import Batch, Queue
from .._history.store import Database, Store, update
from .._ledger.ledger import Ledger
from .._os.descriptors import Descriptor
from .._os.files import Location
from ..errors import GpuSessionError
from . import supervisor
from .control import take_runner_lock
from .spec import OPTIONS

assert sys.platform != "win32"

#: Seconds before a job is tried again whose supervisor has ended without starting it.
_RETRY = 2.0
#: A job that is past its `--timeout` gets this long for one try, as `--timeout 0` promises.
_ONE_TRY = 3.0
_UNSTARTED = "state = 'queued' AND batch = ? AND attempts = 0"


def main(state: str, ledger: str, allocation: str, lock_fd: str) -> None:
    # Jobs must not inherit what `nohup` or a shell's `&` has done to the first `submit`.
    for number in signal.valid_signals() - {
        signal.SIGKILL,
        signal.SIGSTOP,
        signal.SIGPIPE,
        signal.SIGXFSZ,
    }:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    import filelock  # noqa: F401 (Each supervisor would otherwise import it for itself.)

    store, queue = Store(StateFolder(state)), Queue(ledger, allocation)
    runner, lock = Runner(store, queue), Descriptor(int, lock_fd)
    os.set_inheritable(lock.fd, False)
    lock.try_lock()  # It is ours already. This makes `close` unlock every copy of it.
    while True:
        runner.serve()
        lock.close()
        # A `submit` may have found the lock taken just as the queue ran empty.
        if not runner.has_work() or (again := take_runner_lock(store, queue)) is None:
            return
        lock = again


class Runner:
    def __init__(self, store: Store, queue: Queue) -> None:
        self._store, self._queue = store, queue
        self._batches: dict[int, Batch] = {}
        self._file: int | None = None
        #: By PID, the supervisors whose jobs have not started yet.
        self._waiting: dict[int, Candidate] = {}
        self._retry_at: dict[int, float] = {}
        with suppress(FileExistsError):
            os.mkfifo(queue.file(store.folder, "fifo"), 0o600)
        os.chmod(queue.file(store.folder, "fifo"), 0o600)
        self._wakeup = Descriptor(
            os.open, queue.file(store.folder, "fifo"), os.O_RDWR | os.O_NONBLOCK
        )

    def has_work(self) -> bool:
        return bool(self._store.read(self._backlogs))

    def serve(self) -> None:
        """Until every job has ended. A full disk is waited out, and a damaged store ends it."""
        while True:
            try:
                if not self._step():
                    return
            except StoreError as error:
                if not error.passing:
                    raise
                time.sleep(_RETRY)
            if select.select([self._wakeup.fd], [], [], 1)[0]:
                os.read(self._wakeup.fd, 65536)

    def _step(self) -> bool:
        self._reap()
        jobs.notice_lost(self._store)
        candidates, doomed, queued, any_left = self._store.read(self._survey)
        if doomed:
            self._store.write(lambda db: self._cancel(db, doomed))
            return self._step()
        # One whose job has started is left to it. One whose job was cancelled heeds the signal.
        wanted = to_stand_in_line(candidates)
        newcomers = [c for c in wanted if c not in self._waiting.values()]
        newcomers = [c for c in newcomers if time.monotonic() >= self._retry_at.get(c.job, 0)]
        turns = self._turns() if newcomers and self._waiting.keys() & queued else {}
        for candidate in newcomers:
            # It takes the place in line of a job that it goes ahead of.
            passed = [
                t
                for pid, t in turns.items()
                if pid in queued and self._passes(candidate, pid, wanted)
            ]
            self._start(candidate, min(passed) - 1 if passed else 0)
        for pid in [pid for pid, candidate in self._waiting.items() if candidate not in wanted]:
            del self._waiting[pid]
            os.kill(pid, supervisor.WITHDRAW)
        return any_left

    def _passes(self, newcomer: Candidate, pid: int, wanted: list[Candidate]) -> bool:
        other = self._waiting[pid]
        ahead = rank(newcomer) < rank(other) and newcomer.low == other.low
        return ahead and (newcomer.next or other not in wanted)

    def _backlogs(self, db: Database) -> list[tuple[Batch, int]]:
        """This queue's batches and their next jobs, but for those that need a later release."""
        found = queues.backlogs(db)
        # A store that takes the place of a damaged one numbers its batches anew.
        known = self._batches if self._file == (file := self._store.inode()) else {}
        self._file = file
        self._batches = {b.batch: known.get(b.batch) or queues.batch(db, b.batch) for b in found}
        pairs = ((self._batches[backlog.batch], backlog.first) for backlog in found)
        return [
            (b, first)
            for b, first in pairs
            if b.queue == self._queue and b.options.keys() <= set(OPTIONS)
        ]

    def _survey(self, db: Database) -> tuple[list[Candidate], dict[int, str], set[int], bool]:
        """What may start; the batches that never will, and why; the waiting supervisors whose jobs
        are still queued; and whether any job is queued, or runs and so may be queued again.
        """
        running = dict(
            db.execute(f"SELECT batch, COUNT(*) FROM jobs WHERE {jobs.LIVE} GROUP BY batch")
        )
        candidates, doomed, backlogs = [], {}, self._backlogs(db)
        for batch, first in backlogs:
            earlier = [job for id in batch.after for job in jobs.where(db, "id = ?", id)]
            is_free = all(job.ended for job in earlier)
            is_free &= running.get(batch.id, 0) < (batch.max_running or 2**62)
            is_late = time.time() > (batch.deadline or math.inf) + _ONE_TRY * is_free
            if failed := [job for job in earlier if job.ended and job.state != "done"]:
                doomed[batch.id] = f"It was to follow job {failed[0].id}, which did not succeed."
            elif (
                is_late
                and db.execute(f"SELECT 1 FROM jobs WHERE {_UNSTARTED}", [batch.id]).fetchone()
            ):
                limit = show_duration(parse_duration("timeout", batch.options["timeout"]))
                doomed[batch.id] = f"It did not start within {limit}."
            elif is_free:
                candidates.append(_candidate(batch, first))
        is_queued = "SELECT 1 FROM jobs WHERE id = ? AND state = 'queued'"
        queued = {
            pid for pid, c in self._waiting.items() if db.execute(is_queued, [c.job]).fetchone()
        }
        is_running = any(queues.batch(db, id).queue == self._queue for id in running if id)
        return candidates, doomed, queued, bool(backlogs) or is_running

    def _cancel(self, db: Database, doomed: dict[int, str]) -> None:
        for batch, why in doomed.items():
            fields = {"state": "cancelled", "ended": time.time(), "note": why}
            update(db, fields, _UNSTARTED, batch)

    def _turns(self) -> dict[int, int]:
        with suppress(GpuSessionError):
            waiters = Ledger(Location(self._queue.ledger)).read(()).waiters
            return {w.holder.pid: w.turn for w in waiters if w.holder.pid in self._waiting}
        return {}

    def _start(self, candidate: Candidate, turn: int) -> None:
        # The supervisor must not die of this signal before it has a handler, nor miss it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [supervisor.WITHDRAW])
        try:
            runner, pid = os.getpid(), os.fork()
        except OSError:
            self._retry_at[candidate.job] = time.monotonic() + _RETRY
            return
        if pid == 0:
            try:
                supervisor.supervise(self._store, self._queue, candidate.job, runner, turn)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        self._waiting[pid] = candidate

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                if candidate := self._waiting.pop(pid, None):
                    self._retry_at[candidate.job] = time.monotonic() + _RETRY


def _candidate(batch: Batch, job: int) -> Candidate:
    options = batch.options
    low = options.get("priority") == "low"
    size = "auto" if is_auto(options.get("mem")) else parse_mem(options.get("mem"))
    request = json.dumps([size, options.get("mps", False), low])
    return Candidate(job, batch.id, request, batch.place, low, bool(batch.next))
