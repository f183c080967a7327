"""Running a batch's `--notify` command, in a fork of the runner that outlives it.

The command counts as sent only once it has ended. A kill can delay or repeat it, but not lose it.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress

from .._core.lifecycle import describe_code, error_line
from .._store import jobs, notifications, queues
from .._store.database import Store
from .._store.folder import StoreError, take_lock
from .._store.queues import Queue
from . import jobs_file, summary

assert sys.platform != "win32"

#: Seconds between two notifiers for the same batch, and between two tries to record the result.
_RETRY = 2.0
#: A runner gives a command up once this many of its notifiers have ended with an error.
_MOST_FAILURES = 3
#: A command that dies of one of these was stopped from outside, as at a shutdown.
_INTERRUPTED = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP)
_MOST_OUTPUT = 4096


class Notifiers:
    """The runner's side: it keeps one notifier going for each command that is due."""

    def __init__(self, store: Store, queue: Queue) -> None:
        self._store, self._queue = store, queue
        self._origin_by_pid: dict[int, int] = {}
        #: By the origin.
        self._retry_at: dict[int, float] = {}
        self._failures: Counter[int] = Counter()

    def start(self, origins: Iterable[int]) -> None:
        for origin in set(origins) - set(self._origin_by_pid.values()):
            if self._failures[origin] >= _MOST_FAILURES:
                _record(self._store, origin, "It was cut short each time.")
            elif time.monotonic() >= self._retry_at.get(origin, 0):
                self._retry_at[origin] = time.monotonic() + _RETRY
                with suppress(OSError):
                    self._origin_by_pid[self._fork(origin)] = origin

    def note_exit(self, pid: int, code: int) -> None:
        origin = self._origin_by_pid.pop(pid, None)
        if origin is not None and code != 0:
            self._failures[origin] += 1

    def _fork(self, origin: int) -> int:
        if pid := os.fork():
            return pid
        code = 1
        try:
            os.setsid()
            signal.pthread_sigmask(signal.SIG_SETMASK, [])  # The command would inherit it.
            with suppress(StoreError):  # The command has not run, and the runner will try again.
                if not _notify(self._store, origin):
                    os._exit(1)
            self._queue.wake_runner(self._store.folder)
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)


def _notify(store: Store, origin: int) -> bool:
    """Runs the command, unless another notifier does or did. Returns False if it was killed."""
    path = notifications.lock_path(store.folder, origin)
    with store.folder.errors():
        lock = take_lock(path)
    if lock is None:
        return True
    due = [found for found in store.read(notifications.pending) if found.origin == origin]
    if due:
        members = store.read(lambda db: jobs.of_origin(db, origin))
        first = members[0]
        environment, umask = store.read(
            lambda db: queues.environment_and_umask(db, first.batch or 0)
        )
        os.umask(umask)
        with suppress(OSError):  # A folder that has gone must not cost the notification.
            os.chdir(first.folder or "")
        code, output = _run(due[0].command, summary.of_batch(members), environment)
        if code in _INTERRUPTED:
            return False
        last_line = error_line((output.strip().splitlines() or [""])[-1]) or ""
        _record(store, origin, f"It {describe_code(code)}. {last_line}".strip() if code else None)
    with suppress(FileNotFoundError):
        os.unlink(path)
    lock.close()
    return True


def _run(command: str, text: str, environment: Mapping[str, str]) -> tuple[int, str]:
    """Returns the exit code and the end of the output.

    Its streams are files. With pipes, we would also wait for what it leaves in the background.
    """
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as output:
        stdin.write(text.encode(errors="replace"))
        stdin.seek(0)
        argv = [jobs_file.shell(), "-c", command]
        code = subprocess.call(argv, stdin=stdin, stdout=output, stderr=output, env=environment)
        output.seek(max(0, output.seek(0, os.SEEK_END) - _MOST_OUTPUT))
        return code, output.read().decode(errors="replace")


def _record(store: Store, origin: int, error: str | None) -> None:
    """It waits out a full disk. Otherwise the command would run again and again."""
    while True:
        try:
            store.write(lambda db: notifications.mark_sent(db, origin, error, time.time()))
            return
        except StoreError as problem:
            if not problem.is_transient or not store.exists():
                raise
        time.sleep(_RETRY)
