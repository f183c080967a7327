"""Background threads that stop for every fork, and start again in the parent.

A thread that is running at a fork may hold a lock that the child then waits on for ever, and from
Python 3.12 on every ``DataLoader`` would warn about it.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress

from .._caps import console
from .descriptors import LOCK

#: Held while threads start and stop, and across every fork.
GUARD = threading.RLock()
_wanted: list[Background] = []


class Background:
    """Calls *step* again and again. *wake* must make a step that is waiting return soon."""

    def __init__(self, name: str, step: Callable[[], None], wake: Callable[[], None]) -> None:
        self._name, self._step, self._wake = name, step, wake
        self._should_run = False
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        with GUARD:
            if self not in _wanted:
                _wanted.append(self)
            self._resume()

    def stop(self) -> None:
        with GUARD:
            if self in _wanted:
                _wanted.remove(self)
            self._pause()

    def retire(self) -> None:
        """Stop from within a step. It takes no lock that a fork might be holding."""
        self._should_run = False
        with suppress(ValueError):
            _wanted.remove(self)

    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def _resume(self) -> None:
        with LOCK:
            self._should_run = True
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                with suppress(RuntimeError):  # The interpreter is shutting down.
                    self._thread.start()

    def _pause(self) -> threading.Thread | None:
        self._should_run, thread = False, self._thread
        if thread is None or not thread.is_alive() or thread is threading.current_thread():
            return None
        self._wake()
        thread.join(3)  # A step may be in the user's code, which may be waiting for this thread.
        return thread

    def _run(self) -> None:
        while True:
            with LOCK:
                if not self.is_current():  # Ctrl-C cut its start short, and another has come.
                    return
                if not self._should_run:
                    self._thread = None
                    return
            self._step()


class Periodic(Background):
    """Calls *task* every *period* seconds."""

    def __init__(self, name: str, task: Callable[[], None], period: float = 1) -> None:
        self._task, self._period = task, period
        # It outlasts the thread, or a program that forks often would never be looked after.
        self._due = time.monotonic() + period
        # A bare lock, since Ctrl-C can leave an Event locked for good.
        self._asleep = threading.Lock()
        self._asleep.acquire()
        self._reported_errors: set[str] = set()
        super().__init__(name, self._call_when_due, self._end_sleep)

    def _end_sleep(self) -> None:
        with suppress(RuntimeError):
            self._asleep.release()

    def _call_when_due(self) -> None:
        if self._asleep.acquire(timeout=max(0.0, self._due - time.monotonic())):
            return
        self._due = time.monotonic() + self._period
        try:
            self._task()
        except Exception as error:  # Nobody could catch it here, and the next round may work.
            if str(error) not in self._reported_errors:
                self._reported_errors.add(str(error))
                console.say(str(error).removeprefix("gpusession: "))


def pause_all() -> None:
    """Stop every background thread before a fork, and wait until the kernel has removed it."""
    for entry in list(warnings.filters):
        if getattr(entry[1], "pattern", None) == _fork_warning():
            warnings.filters.remove(entry)  # type: ignore[attr-defined]
    for thread in [background._pause() for background in list(_wanted)]:
        # Python counts the kernel's threads, and one is listed a moment longer than join() waits.
        if thread and not thread.is_alive():
            task, deadline = f"/proc/self/task/{thread.native_id}", time.monotonic() + 3
            while os.path.exists(task) and time.monotonic() < deadline:
                time.sleep(0.00005)


def forget_inherited() -> None:
    _wanted.clear()


def resume_all() -> None:
    """Start the background threads again after a fork."""
    if _wanted and sys.version_info >= (3, 13) and _is_only_thread():
        # Some releases count threads after the fork hook, and would warn about one that did not
        # exist at the fork. The filter goes before the next fork, so it hides no true warning.
        warnings.filterwarnings("ignore", _fork_warning(), DeprecationWarning)
    for background in list(_wanted):
        background._resume()


def _fork_warning() -> str:
    return rf"This process \(pid={os.getpid()}\) is multi-threaded"


def _is_only_thread() -> bool:
    try:
        return len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return threading.active_count() == 1
