"""The one background thread. It stops for every fork, and starts again in the parent."""

from __future__ import annotations

import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress

from . import console

# Fork hooks run in the reverse of their order, and the thread must stop before that one takes its
# lock.
from . import locks as _locks  # noqa: F401

_guard = threading.RLock()
_task: Callable[[], None] | None = None
_period = 1.0
_due = 0.0
_running: tuple[threading.Thread, threading.Event] | None = None
_filter: object = None


def keep(task: Callable[[], None] | None, period: float = 1.0) -> None:
    """Run *task* every *period* seconds from now on, in place of any earlier one."""
    global _task, _period, _due
    with _guard:
        _stop()
        _task, _period, _due = task, period, time.monotonic() + period
        _start()


def _start() -> None:
    global _running
    if _task is not None:
        stop = threading.Event()
        thread = threading.Thread(target=_run, args=(_task, stop), name="gpusession", daemon=True)
        _running = thread, stop
        with suppress(RuntimeError):  # The interpreter is shutting down.
            thread.start()


def _stop() -> threading.Thread | None:
    global _running
    if _running is None:
        return None
    (thread, stop), _running = _running, None
    stop.set()
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join()
    _remove_filter()
    return thread


def _run(task: Callable[[], None], stop: threading.Event) -> None:
    global _due
    complaints = set()
    # `_due` outlasts the thread, or a program that forks often would never be looked after.
    while not stop.wait(max(0.0, _due - time.monotonic())):
        _due = time.monotonic() + _period
        try:
            task()
        except Exception as error:  # Nobody could catch it here, and the next round may work.
            if str(error) not in complaints:
                complaints.add(str(error))
                console.say(str(error).removeprefix("gpusession: "))


def _before_fork() -> None:
    _guard.acquire()
    thread = _stop()
    # Python counts the kernel's threads, and ours is listed a moment longer than join() waits.
    give_up = time.monotonic() + 0.1
    while thread and os.path.exists(f"/proc/self/task/{thread.native_id}"):
        if time.monotonic() > give_up:
            break
        time.sleep(0.00005)


def _in_parent() -> None:
    global _filter
    try:
        if _task is not None and sys.version_info >= (3, 13) and _is_only_thread():
            # Some releases count threads after this hook, and would warn about one that did not
            # exist at the fork. The filter goes before the next fork, so it hides no true warning.
            text = rf"This process \(pid={os.getpid()}\) is multi-threaded"
            warnings.filterwarnings("ignore", text, DeprecationWarning)
            _filter = warnings.filters[0]
        _start()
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
    global _guard, _task
    _guard, _task = threading.RLock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
