"""The helper behind a job queue. It forks a supervisor for each job that is to stand in line.

It keeps nothing that is not in the store, so it can be killed at any moment and started again.
"""

import math
import os
import select
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from .._core.backlog import Candidate, Like, find_held_back, rank, to_stand_in_line
from .._core.durations import parse_duration, show_limit
from .._core.lifecycle import ENDED, FAILURE, Ending, State, Stop, describe_code
from .._core.model import Waiter
from .._launch.spec import STORED_OPTIONS
from .._ledger.ledger import Ledger
from .._os.descriptors import Descriptor
from .._os.files import Location
from .._parking import orphans
from .._store import jobs, line_file, notifications, queues, transitions
from .._store.database import Database, Store
from .._store.folder import StateFolder, StoreError
from .._store.lost import notice_lost
from .._store.queues import OWN_LOCK, Batch, Queue
from ..errors import GpuSessionError
from . import notifier, runner_lock, supervisor
from .outlook import candidate_of

assert sys.platform != "win32"

#: Seconds before a job is tried again whose supervisor has ended without starting it.
_RETRY = 2.0
#: A job that is past its `--timeout` gets this long for one try, as `--timeout 0` promises.
_ONE_TRY = 3.0
#: A job fails once this many of its supervisors have crashed before they could start it.
_MOST_CRASHES = 3
#: A supervisor that ends in any other way has crashed. These signals are somebody's doing.
_ORDINARY_ENDS = (0, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP, -signal.SIGINT)


def serve(state: str, ledger: str, allocation: str, *lock_fds: str) -> None:
    """It is handed its own lock, and the one that all releases share if that was free."""
    _reset_signals()
    store, queue = Store(StateFolder(state)), Queue(ledger, allocation)
    locks = [Descriptor(int, fd) for fd in lock_fds]
    for lock in locks:
        os.set_inheritable(lock.fd, False)
        lock.try_lock()  # It is ours already. This makes `close` unlock every copy of it.
    runner = Runner(store, queue)
    while True:
        shared = locks[1] if len(locks) > 1 else runner_lock.take_over(store, queue)
        if shared is None:
            queue.wake_runner(store.folder)
            return
        runner.run()
        shared.close()
        locks[0].close()
        # A `submit` may have found the lock taken just as the queue ran empty.
        own = runner_lock.take(store, queue, OWN_LOCK) if runner.has_work() else None
        if own is None:
            return
        locks = [own]


def _reset_signals() -> None:
    """Keeps jobs from inheriting what `nohup` or a shell's `&` has done to the first `submit`."""
    left_alone = {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}
    for number in signal.valid_signals() - left_alone:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


class _Survey(NamedTuple):
    """The queue as it was in one transaction."""

    #: The next job of each batch that nothing holds back.
    candidates: list[Candidate]
    #: The batches whose jobs will never start, each with the reason.
    hopeless: dict[int, Ending]
    #: The PIDs of the supervisors in line whose jobs are still queued.
    still_queued: set[int]
    #: The origins whose jobs have all ended, and whose `--notify` command has yet to be run.
    to_notify: list[int]
    #: Whether any job is queued, or runs and so may be queued again, or a notification is due.
    has_work: bool


class Runner:
    def __init__(self, store: Store, queue: Queue) -> None:
        self._store, self._queue = store, queue
        #: Every batch that has queued or running jobs, by its id; and the file that they came from.
        self._batches: dict[int, Batch] = {}
        self._inode: int | None = None
        #: By PID, the supervisors whose jobs have not started yet.
        self._in_line: dict[int, Candidate] = {}
        self._held_likes: set[Like] = set()
        #: By the job's id.
        self._retry_at: dict[int, float] = {}
        self._crashes: Counter[int] = Counter()
        self._notifiers = notifier.Notifiers(store, queue)
        self._published: dict[int, int] | None = None
        fifo = queue.file(store.folder, "fifo")
        with suppress(FileExistsError):
            os.mkfifo(fifo, 0o600)
        os.chmod(fifo, 0o600)
        self._wakeup = Descriptor(os.open, fifo, os.O_RDWR | os.O_NONBLOCK)

    def has_work(self) -> bool:
        return self._store.read(self._survey).has_work

    def run(self) -> None:
        """Blocks until every job has ended. It waits out a full disk, but not a damaged store."""
        while True:
            try:
                if not self._step():
                    return
            except StoreError as error:
                if not error.is_transient:
                    raise
                time.sleep(_RETRY)
            if select.select([self._wakeup.fd], [], [], 1)[0]:
                os.read(self._wakeup.fd, 65536)

    def _step(self) -> bool:
        """Brings the line up to date, and returns whether there is work left."""
        self._reap()
        notice_lost(self._store)
        survey = self._store.read(self._survey)
        while survey.hopeless:
            self._end_hopeless(survey.hopeless)
            survey = self._store.read(self._survey)

        waiters = self._waiters(survey.still_queued)
        verdicts = {self._in_line[pid].job: waiter.is_held_back for pid, waiter in waiters.items()}
        held_back = find_held_back(survey.candidates, verdicts, self._held_likes)
        wanted = to_stand_in_line(survey.candidates, held_back)
        self._held_likes = {candidate.like for candidate in wanted if candidate.job in held_back}
        newcomers = [
            candidate
            for candidate in wanted
            if candidate not in self._in_line.values()
            and time.monotonic() >= self._retry_at.get(candidate.job, 0)
        ]
        turns = {pid: waiter.turn for pid, waiter in waiters.items()}
        for candidate in newcomers:
            # It takes the place in line of a job that it goes ahead of.
            passed = [turn for pid, turn in turns.items() if self._passes(candidate, pid, wanted)]
            self._fork_supervisor(candidate, min(passed) - 1 if passed else 0)
        # A supervisor whose job has started ignores the signal.
        for pid in [pid for pid, candidate in self._in_line.items() if candidate not in wanted]:
            del self._in_line[pid]
            os.kill(pid, supervisor.WITHDRAW)
        self._publish_line()
        self._notifiers.start(survey.to_notify)
        orphans.unpause(self._store)  # It comes last, so that the next job does not wait for it.
        return survey.has_work

    def _publish_line(self) -> None:
        line = {pid: candidate.job for pid, candidate in self._in_line.items()}
        if line != self._published:
            line_file.write(self._store.folder, self._queue, line)
            self._published = line

    def _survey(self, db: Database) -> _Survey:
        next_jobs, running = queues.next_jobs(db), queues.active_counts(db)
        self._load_batches(db, [*next_jobs, *running])
        ours = [batch for batch in self._batches.values() if self._is_ours(batch)]
        waiting = [batch for batch in ours if batch.id in next_jobs]
        awaited = {id for batch in waiting for id in batch.after}
        states = jobs.states_of(db, awaited | {c.job for c in self._in_line.values()})

        running_of_origin: Counter[int] = Counter()
        for id, count in running.items():
            running_of_origin[self._batches[id].origin] += count

        candidates, hopeless = [], {}
        for batch in waiting:
            is_free = all(states.get(id, State.DONE) is State.DONE for id in batch.after)
            has_a_slot = running_of_origin[batch.origin] < (batch.max_running or math.inf)
            is_free = is_free and has_a_slot and not batch.held
            try:
                ending = _why_hopeless(batch, states, is_free=is_free)
                if ending and queues.never_started(db, batch.id, limit=1):
                    hopeless[batch.id] = ending
                elif is_free:
                    candidates.append(candidate_of(batch, next_jobs[batch.id]))
            except GpuSessionError as error:  # A later release has stored a value of its own.
                if queues.never_started(db, batch.id, limit=1):
                    note = f"It could not be started. {error}"
                    hopeless[batch.id] = Ending(FAILURE, Stop.FAULT, note)
        still_queued = {
            pid for pid, c in self._in_line.items() if states.get(c.job) is State.QUEUED
        }
        to_notify = [found.origin for found in notifications.pending(db) if found.is_due]
        return _Survey(candidates, hopeless, still_queued, to_notify, bool(ours or to_notify))

    def _load_batches(self, db: Database, ids: list[int]) -> None:
        inode = self._store.inode()
        if inode != self._inode:  # A store that replaces a damaged one numbers its batches anew.
            self._inode, self._batches = inode, {}
        self._batches = {id: self._batches.get(id) or queues.batch(db, id) for id in sorted(ids)}

    def _is_ours(self, batch: Batch) -> bool:
        """A batch with an option that we do not know is left for the release that does."""
        is_in_queue = (batch.ledger, batch.allocation) == self._queue
        return is_in_queue and batch.options.keys() <= STORED_OPTIONS

    def _end_hopeless(self, hopeless: Mapping[int, Ending]) -> None:
        """Ends the unstarted jobs of these batches, and cancels all that were to follow them.

        One pass is enough, unless an edit has moved a job to a later batch than its dependants'.
        """

        def end(db: Database) -> None:
            ended: set[int] = set()
            for batch in self._batches.values():
                ending = hopeless.get(batch.id)
                if ending is None and (ids := ended.intersection(batch.after)):
                    ending = _dependency_failed(min(ids))
                if ending is not None and self._is_ours(batch):
                    for key in queues.never_started(db, batch.id):
                        transitions.end_wait(db, key, ending, time.time())
                        ended.add(key.id)

        self._store.write(end)

    def _waiters(self, pids: set[int]) -> dict[int, Waiter]:
        """Returns the entry in the machine's line of each of these supervisors that has one."""
        if pids:
            with suppress(GpuSessionError):
                waiters = Ledger(Location(self._queue.ledger)).read(()).waiters
                return {w.holder.pid: w for w in waiters if w.holder.pid in pids}
        return {}

    def _passes(self, newcomer: Candidate, pid: int, wanted: list[Candidate]) -> bool:
        other = self._in_line[pid]
        is_ahead = rank(newcomer) <= rank(other) and newcomer.low == other.low
        return is_ahead and (newcomer.next or other not in wanted)

    def _fork_supervisor(self, candidate: Candidate, turn: int) -> None:
        # The supervisor must not die of this signal before it has a handler, nor miss it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [supervisor.WITHDRAW])
        try:
            runner, pid = os.getpid(), os.fork()
        except OSError:
            self._retry_at[candidate.job] = time.monotonic() + _RETRY
            return
        if pid == 0:
            code = 1
            try:
                supervisor.supervise(self._store, self._queue, candidate.job, runner, turn)
                code = 0
            except BaseException:
                traceback.print_exc(file=sys.__stderr__)
            finally:
                os._exit(code)
        self._in_line[pid] = candidate

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = ended[0], os.waitstatus_to_exitcode(ended[1])
                self._notifiers.note_exit(pid, code)
                if candidate := self._in_line.pop(pid, None):
                    self._retry_at[candidate.job] = time.monotonic() + _RETRY
                    if code not in _ORDINARY_ENDS:
                        self._count_crash(candidate.job, code)

    def _count_crash(self, id: int, code: int) -> None:
        self._crashes[id] += 1
        if self._crashes[id] < _MOST_CRASHES:
            return
        note = f"It could not be started, since its supervisor {describe_code(code)} each time."

        def fail(db: Database) -> None:
            for job in jobs.by_ids(db, jobs.states_of(db, [id])):
                transitions.end_wait(db, job.key, Ending(FAILURE, Stop.FAULT, note), time.time())

        self._store.write(fail)


def _why_hopeless(batch: Batch, states: Mapping[int, State], *, is_free: bool) -> Ending | None:
    """Returns how the batch's unstarted jobs end, if they can no longer start."""
    for id in batch.after:
        if states.get(id) in ENDED and states[id] is not State.DONE:
            return _dependency_failed(id)
    if batch.deadline and time.time() > batch.deadline + (_ONE_TRY if is_free else 0):
        limit = show_limit(parse_duration("timeout", batch.options["timeout"]))
        return Ending(stop=Stop.WAIT_TIMEOUT, note=f"It did not start within {limit}.")
    return None


def _dependency_failed(id: int) -> Ending:
    return Ending(stop=Stop.DEPENDENCY, note=f"{jobs.WAS_TO_FOLLOW} {id}, which did not succeed.")
