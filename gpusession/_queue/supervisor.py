"""The launcher of one attempt of a submitted job. It outlives the runner that forks it."""

import io
import os
import shlex
import shutil
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Mapping
from contextlib import suppress

from .._caps import console
from .._claim.caller import Caller
from .._claim.notice import Notice
from .._core.lifecycle import FAILURE, Ending, State, Stop, error_line
from .._launch import command
from .._launch.advice import for_command_line
from .._launch.child import Child
from .._launch.lease_handle import OwnLease
from .._launch.spec import Spec, parse_spec
from .._os import processes
from .._store import jobs, queues, transitions
from .._store.database import Store
from .._store.folder import StoreError, open_private
from .._store.jobs import Job
from .._store.queues import Queue
from .._store.recorder import SubmittedJobRecorder
from ..errors import AcquireTimeoutError, GpuSessionError, LedgerError, NoGpuError
from .pipelines import with_checked_pipelines

assert sys.platform != "win32"

from .._os.posix.foreground import start_program  # noqa: E402

#: The runner sends this to a supervisor that is to leave the line. Later it is ignored.
WITHDRAW = signal.SIGUSR2


def supervise(store: Store, queue: Queue, id: int, runner: int, turn: int) -> None:
    """Waits for the job's lease, and runs one attempt. *turn* is a place in line to take, or 0."""
    os.setsid()
    signal.signal(WITHDRAW, lambda *_: os._exit(0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [WITHDRAW])
    try:
        [job] = store.read(lambda db: jobs.by_ids(db, [id]))
    except GpuSessionError:
        return
    # After a failure of the store the job is still queued, and the runner will try again.
    with suppress(StoreError):
        _Supervisor(store, queue, job).run(_OnBehalfOfRunner(store, job, runner, turn))


class _OnBehalfOfRunner(Caller):
    def __init__(self, store: Store, job: Job, pid: int, turn: int) -> None:
        super().__init__(Notice(silent=True))
        self._store, self._key, self._pid, self.turn = store, job.key, pid, turn
        self._rule: str | None = None

    def note_house_rule(self, why: str | None) -> None:
        """Puts it into the job's note, where `status`, `history` and `wait` find it."""
        if why != self._rule:
            key, note = self._key, f"{jobs.CANNOT_START} {why}." if why else None
            with suppress(StoreError):
                self._store.write(
                    lambda db: transitions.set_note(db, key, note, if_in=State.QUEUED)
                )
                self._rule = why

    def is_stopped(self) -> bool:
        if os.getppid() != self._pid:  # The next runner will put its own supervisor in line.
            os._exit(0)
        return processes.stat(self._pid).stopped


class _Supervisor:
    def __init__(self, store: Store, queue: Queue, job: Job) -> None:
        self._store, self._queue, self._job = store, queue, job
        self._recorder = SubmittedJobRecorder(job, store.folder)
        self._has_started = False
        self._is_told_to_stop = False
        #: What is said before the job starts. It goes into the log if the job does.
        self._early_output = sys.stderr = io.StringIO()
        warnings.showwarning = lambda message, *_, **__: console.write(f"{message}\n")

    def run(self, caller: Caller) -> None:
        try:
            spec = self._take_on_settings()
            lease = command.claim(spec, caller)
            if shutil.disk_usage(self._store.folder.path).free < 2**20:
                # One job after another would fail at its first line of output.
                self._stay_queued("The disk for its log is full.")
                return
            self._run_attempt(spec, lease)
        except StoreError:
            raise
        except AcquireTimeoutError as error:
            self._end(Ending(stop=Stop.WAIT_TIMEOUT, note=error.problem))
        except (LedgerError, NoGpuError) as error:
            # It could run when it was submitted. A fault of the machine must not empty the queue.
            self._stay_queued(for_command_line(error))
            return
        except GpuSessionError as error:
            note = f"It could not be started. {for_command_line(error)}"
            self._end(Ending(FAILURE, Stop.FAULT, note))
        except Exception as error:
            traceback.print_exc()
            line = error_line("".join(traceback.format_exception_only(error)))
            self._end(Ending(FAILURE, Stop.FAULT, "Its supervisor has failed.", line))
        self._queue.wake_runner(self._store.folder)

    # The next four members are what `command.Launcher` asks for.

    signals: Mapping[int, float] = {}

    def spawn(self, keep_open: list[int]) -> Child:
        self._has_started = True
        for fd in (1, 2):
            os.dup2(self._log.fd, fd)
        sys.stderr = sys.__stderr__
        console.write(self._early_output.getvalue())
        os.chdir(self._job.folder or "")  # It may have been deleted and made again meanwhile.
        argv = self._job.argv or []
        if self._job.command != shlex.join(argv):  # It is a line of a jobs file.
            argv = with_checked_pipelines(argv)
        child = Child(start_program(argv, keep_open, start_new_session=True))
        self._queue.wake_runner(self._store.folder)
        return child

    def reason_to_stop(self) -> tuple[Stop, str] | None:
        if not self._is_told_to_stop:
            return None
        return Stop.LAUNCHER_GONE, "Its supervisor was told to stop, as at a logout or a shutdown."

    def can_repeat(self) -> bool:
        return True  # It has no input.

    def _take_on_settings(self) -> Spec:
        """Takes on the environment, the umask and the folder of the job's `submit`."""
        job, batch_id = self._job, self._job.batch or 0
        batch, (environment, umask) = self._store.read(
            lambda db: (queues.batch(db, batch_id), queues.environment_and_umask(db, batch_id))
        )
        os.environ.clear()
        # Python would keep its output back, so that `logs -f` shows nothing and a kill loses it.
        os.environ.update({"PYTHONUNBUFFERED": "1", **environment})
        os.umask(umask)
        with suppress(OSError):  # It has to exist only when the job starts.
            os.chdir(job.folder or "")
        spec = parse_spec(job.argv or [], batch.options, job.folder, job.label)
        if job.attempts:
            return spec.after_out_of_memory(job.memory or 0)
        left = None if batch.deadline is None else max(0, batch.deadline - time.time())
        return spec._replace(request=spec.request._replace(timeout=left, was_accepted=True))

    def _run_attempt(self, spec: Spec, lease: OwnLease) -> None:
        signal.signal(WITHDRAW, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        folder = self._store.folder
        folder.prepare()
        with folder.errors():
            self._log = open_private(folder.log(self._job.id), os.O_WRONLY | os.O_APPEND)
        try:
            command.CommandAttempt(spec, lease, self._recorder, self, stderr=self._log.fd).run()
        finally:
            if not self._has_started and self._recorder.token:
                self._recorder.token.close()

    def _on_signal(self, number: int, frame: object) -> None:
        self._is_told_to_stop = True

    def _stay_queued(self, why: str) -> None:
        key, note = self._job.key, f"{jobs.CANNOT_START} {why}"
        self._store.write(lambda db: transitions.set_note(db, key, note, if_in=State.QUEUED))

    def _end(self, ending: Ending) -> None:
        if self._has_started:
            self._recorder.conclude(ending)
        else:  # Another supervisor may have started the job, and then it is not ours to end.
            key = self._job.key
            self._store.write(lambda db: transitions.end_wait(db, key, ending, time.time()))
