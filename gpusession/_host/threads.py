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

# Fork hooks run in the reverse of their order, and threads must stop before that takes a lock.
from . import locks as _locks  # noqa: F401

_guard = threading.RLock()
_wanted: list[Background] = []
_filter: object = None


class Background:
    """Calls *step* again and again. *wake* must make a step that is waiting return soon."""

    def __init__(self, name: str, step: Callable[[], None], wake: Callable[[], None]) -> None:
        self._name, self._step, self._wake = name, step, wake
        self._go = False
        self._thread: threading.Thread | None = None
        self._state = threading.Lock()

    def start(self) -> None:
        with _guard:
            if self not in _wanted:
                _wanted.append(self)
            self._resume()

    def stop(self) -> None:
        with _guard:
            if self in _wanted:
                _wanted.remove(self)
            self._pause()

    def retire(self) -> None:
        """Stop from within a step. It takes no lock that a fork might be holding."""
        self._go = False
        with suppress(ValueError):
            _wanted.remove(self)

    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def _resume(self) -> None:
        with self._state:
            self._go = True
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                with suppress(RuntimeError):  # The interpreter is shutting down.
                    self._thread.start()

    def _pause(self) -> threading.Thread | None:
        self._go, thread = False, self._thread
        if thread is None or not thread.is_alive() or thread is threading.current_thread():
            return None
        self._wake()
        thread.join(3)  # A step may be in the user's code, which may be waiting for this thread.
        return thread

    def _run(self) -> None:
        while True:
            with self._state:
                if not self._go:
                    self._thread = None
                    return
            self._step()


def _before_fork() -> None:
    _guard.acquire()
    _remove_filter()
    for thread in [background._pause() for background in list(_wanted)]:
        # Python counts the kernel's threads, and one is listed a moment longer than join() waits.
        give_up = time.monotonic() + 0.1
        while thread and os.path.exists(f"/proc/self/task/{thread.native_id}"):
            if time.monotonic() > give_up:
                break
            time.sleep(0.00005)


def _in_parent() -> None:
    global _filter
    try:
        if _wanted and sys.version_info >= (3, 13) and _is_only_thread():
            # Some releases count threads after this hook, and would warn about one that did not
            # exist at the fork. The filter goes before the next fork, so it hides no true warning.
            text = rf"This process \(pid={os.getpid()}\) is multi-threaded"
            warnings.filterwarnings("ignore", text, DeprecationWarning)
            _filter = warnings.filters[0]
        for background in list(_wanted):
            background._resume()
    finally:
        _guard.release()


def _is_only_thread() -> bool:
    try:
        return len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return threading.active_count() == 1


def _remove_filter() -> None:
    global _filter
    if _filter in warnings.filters:
        warnings.filters.remove(_filter)  # type: ignore[attr-defined]
    _filter = None


def _in_child() -> None:
    global _guard
    _guard = threading.RLock()
    _wanted.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
