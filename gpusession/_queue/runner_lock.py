"""Making sure that a job queue has one runner, and that it is today's."""

import os
import time
from contextlib import suppress

from .._caps import console
from .._claim.pin import unpinned
from .._os import helper
from .._os.descriptors import Descriptor
from .._store.database import Store
from .._store.folder import StoreError, open_private, take_lock
from .._store.queues import OWN_LOCK, SHARED_LOCK, Queue

#: Seconds for which today's runner tries to take over from one of release 46dd17f.
_TAKE_OVER_TIMEOUT = 10


def ensure_runner(store: Store, queue: Queue) -> None:
    """Wakes the queue's runner, or starts one.

    A new runner is handed the locks, so that the queue never looks stalled while Python starts.
    """
    try:
        own = take(store, queue, OWN_LOCK)
        if own is None:
            queue.wake_runner(store.folder)
            return
        locks = [lock for lock in (own, take(store, queue, SHARED_LOCK)) if lock]
        fds = [lock.fd for lock in locks]
        flags = os.O_WRONLY | os.O_TRUNC | os.O_APPEND
        try:
            with open_private(queue.file(store.folder, "log"), flags) as log:
                arguments, env = [store.folder.path, *queue, *fds], unpinned(os.environ)
                helper.start_detached("_queue.runner", arguments, env=env, fds=fds, output=log.fd)
        finally:
            for lock in locks:
                lock.drop()
    except (OSError, StoreError) as error:
        console.say(f"the jobs are queued, but their runner cannot start: {error}")


def take(store: Store, queue: Queue, kind: str) -> Descriptor | None:
    """Takes one of the runner's locks. Returns None if a runner has it."""
    with store.folder.errors():
        return take_lock(queue.file(store.folder, kind))


def take_over(store: Store, queue: Queue) -> Descriptor | None:
    """Takes the lock that all releases share, and kills a runner of release 46dd17f that has it.

    That loses nothing, since a runner keeps all its state in the store. Returns None if the other
    runner is out of reach, as in another container.
    """
    deadline = time.monotonic() + _TAKE_OVER_TIMEOUT
    while (lock := take(store, queue, SHARED_LOCK)) is None and time.monotonic() < deadline:
        _kill_old_runner(store, queue)
        time.sleep(0.02)
    return lock


def last_error(store: Store, queue: Queue) -> str | None:
    """Returns the last line of the latest runner's log, to which it writes only as it dies."""
    with suppress(OSError), open(queue.file(store.folder, "log"), errors="replace") as log:
        return next(reversed(log.read().strip().splitlines()), None)
    return None


def _kill_old_runner(store: Store, queue: Queue) -> None:
    import psutil

    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError, ValueError):
            *_, program, _home, state, ledger, allocation, _lock = process.cmdline()
            is_old = "from gpusession._jobs.runner import main" in program
            # Its supervisors are forks of it, but each leads a session of its own.
            is_runner = is_old and getattr(os, "getsid")(process.pid) != process.pid  # noqa: B009
            has_this_queue = is_runner and (ledger, allocation) == queue
            if has_this_queue and os.path.samefile(state, store.folder.path):
                process.kill()
