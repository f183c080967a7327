"""One submitted job, from its place in line to its record. It outlives the runner that forks it."""

import io
import os
import shlex
import shutil
import signal
import sys
import time
import warnings

from .._caps import console
from .._claim.caller import Caller
from .._claim.notice import Notice
from .._history import jobs, queues
from .._history.folder import StoreError, Token, open_private
from .._history.jobs import Job
from .._history.queues import Queue
from .._history.record import Record
from .._history.store import Store, update
from .._os import processes
from ..errors import AcquireTimeoutError, GpuSessionError, LedgerError, NoGpuError
from .child import Child
from .pipelines import with_checked_pipelines
from .spec import FAILURE, Spec, parse_spec
from .watch import Watch

assert sys.platform != "win32"

from .._os.posix.foreground import start_program  # noqa: E402

#: The runner sends this to a supervisor that is to leave the line. Later it is ignored.
WITHDRAW = signal.SIGUSR2
#: A store that takes the place of a damaged one may give the same id to another job.
_QUEUED = "id = ? AND submitted = ? AND state = 'queued'"


class _Runner(Caller):
    def __init__(self, pid: int, turn: int) -> None:
        super().__init__(Notice(silent=True))
        self._pid, self.turn = pid, turn

    def is_stopped(self) -> bool:
        if os.getppid() != self._pid:  # The next runner will put its own supervisor in line.
            os._exit(0)
        return processes.stat(self._pid).stopped


def supervise(store: Store, queue: Queue, id: int, runner: int, turn: int) -> None:
    os.setsid()
    signal.signal(WITHDRAW, lambda *_: os._exit(0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [WITHDRAW])
    sys.stderr = said = io.StringIO()  # It goes into the log if the job starts.
    warnings.showwarning = lambda message, *_, **__: console.write(f"{message}\n")

    def end_unstarted(state: str, note: str, code: int | None = None) -> None:
        ended = None if state == "queued" else time.time()
        fields = {"state": state, "note": note, "exit": code, "ended": ended}
        store.write(lambda db: update(db, fields, _QUEUED, id, job.submitted))

    try:
        [job] = store.read(lambda db: jobs.by_ids(db, [id]))
    except GpuSessionError:
        return
    try:
        spec = _enter_surroundings(store, job)
        watch = Watch(spec, _Runner(runner, turn))
    except AcquireTimeoutError as error:
        end_unstarted("cancelled", error.problem)
    except (LedgerError, NoGpuError) as error:
        # It could run when it was submitted. A fault of the machine must not empty the queue.
        end_unstarted("queued", f"It cannot start yet. {error}")
        return
    except StoreError:
        return
    except (GpuSessionError, OSError) as error:
        end_unstarted("failed", f"It could not be started. {error}", FAILURE)
    else:
        if shutil.disk_usage(store.folder.path).free < 2**20:
            # One job after another would fail at its first line of output.
            end_unstarted("queued", "It cannot start yet. The disk for its log is full.")
            return
        signal.signal(WITHDRAW, lambda *_: None)
        _run(store, queue, job, spec, watch, said.getvalue())
    finally:
        sys.stderr = sys.__stderr__
    queue.wake_runner(store.folder)


def _enter_surroundings(store: Store, job: Job) -> Spec:
    batch, (environment, umask) = store.read(
        lambda db: (queues.batch(db, job.batch or 0), queues.surroundings(db, job.batch or 0))
    )
    os.environ.clear()
    # Python would keep its output back, so that `logs -f` shows nothing and a kill loses it.
    os.environ.update({"PYTHONUNBUFFERED": "1", **environment})
    os.umask(umask)
    os.chdir(job.folder or "")
    spec = parse_spec(job.words or [], batch.options, job.label)
    if job.attempts:
        return spec.after_out_of_memory(job.memory or 0)
    left = None if batch.deadline is None else max(0, batch.deadline - time.time())
    return spec._replace(request=spec.request._replace(timeout=left))


def _run(store: Store, queue: Queue, job: Job, spec: Spec, watch: Watch, said: str) -> None:
    record = Record(store.folder, job.id)
    record.token = token = Token(store.folder, "job")
    try:
        log = open_private(store.folder.log(job.id), os.O_WRONLY | os.O_APPEND)
        # Only one supervisor can make this change, and it is on the disk before the job begins.
        fields = {"state": "running", "token": token.name, "started": time.time(), "note": None}
        fields |= {"attempts": job.attempts + 1, **watch.lease.summary()}
        if not store.write(lambda db: update(db, fields, _QUEUED, job.id, job.submitted)):
            return
        for fd in (1, 2):
            os.dup2(log.fd, fd)
        sys.stderr = sys.__stderr__
        console.write(said)

        def on_stop(number: int, frame: object) -> None:
            watch.verdict = "lost", "Its supervisor was told to stop, as at a logout or a shutdown."

        def start(keep_open: list[int]) -> Child:
            argv = spec.words
            if job.command != shlex.join(argv):  # It is a line of a jobs file.
                argv = with_checked_pipelines(argv)
            child = Child(start_program(argv, keep_open, start_new_session=True))
            queue.wake_runner(store.folder)
            return child

        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, on_stop)
        outcome = watch.see_through(record, start, output=2)[1]
        record.fields |= {"ended": time.time(), **outcome}
        if watch.deserves_more:
            record.fields |= {"state": "queued", "note": watch.make_way()}
            record.fields |= dict.fromkeys(["ended", "exit", "signal", "cause", "pid"])
        _record_for_sure(store, record)
    finally:
        token.close()


def _record_for_sure(store: Store, record: Record) -> None:
    """The lease has ended, so waiting for room on the disk keeps nobody from a GPU."""
    for _ in range(86400 // 2):
        try:
            store.write(record.write)
            return
        except StoreError as error:
            if not error.passing or not store.exists():
                raise
            time.sleep(2)
