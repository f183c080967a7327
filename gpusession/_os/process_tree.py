"""Finding and ending all the processes of a job."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import psutil

from .._boot._gpusession_reports import JOB_VARIABLE

#: Seconds between asking a job to end and killing it.
GRACE = 10


class ProcessTree:
    """A process and its descendants, and whatever else has the job's token in its environment.

    The token finds a process that has put itself in the background and lost its parent.
    """

    def __init__(
        self, pid: int | None, started: float | None = None, token: str | None = None
    ) -> None:
        """With *started*, as `start_time` gives it, a later process with that PID is left alone."""
        self._token = token
        self._known: set[psutil.Process] = set()
        with suppress(psutil.Error):
            root = psutil.Process(pid) if pid else None
            # The time of start is worked out from the clock, which may have been adjusted since.
            if root and (started is None or abs(root.create_time() - started) < 2):
                self._known.add(root)

    def members(self) -> list[psutil.Process]:
        """Looks for its processes anew, and returns them with the oldest first.

        In any other order, a shell would go on to its next command when its child is ended.
        """
        if self._token:
            self._known.update(filter(self._has_token, psutil.process_iter()))
        found: set[psutil.Process] = set()
        for process in _oldest_first(_alive(self._known)):
            if process not in found:
                with suppress(psutil.Error):
                    found.update([process, *process.children(recursive=True)])
        self._known = found - {psutil.Process()}
        return _oldest_first(_alive(self._known))

    def terminate(self) -> None:
        for process in self.members():
            with suppress(psutil.Error):
                process.terminate()
                _resume_if_stopped(process)  # Or it could not act on that.

    def resume(self) -> None:
        """Continues those of its processes that are stopped."""
        for process in self.members():
            with suppress(psutil.Error):
                _resume_if_stopped(process)

    def is_gone(self) -> bool:
        """Returns whether all the processes that have been found so far have ended."""
        return not any(_alive(self._known))

    def kill(self) -> None:
        for _ in range(3):  # One may have started another just before it was killed.
            members = self.members()
            if not members:
                return
            for process in members:
                with suppress(psutil.Error):
                    process.kill()

    def _has_token(self, process: psutil.Process) -> bool:
        with suppress(psutil.Error, OSError):
            return process.environ().get(JOB_VARIABLE, "").endswith(self._token or "?")
        return False


def end_all(trees: Sequence[ProcessTree]) -> None:
    """Asks these processes to end, and kills those that are left after the grace period."""
    for tree in trees:
        tree.terminate()
    deadline = time.monotonic() + GRACE
    while time.monotonic() < deadline and not all(tree.is_gone() for tree in trees):
        time.sleep(0.02)
    for tree in trees:
        tree.kill()


def start_time(pid: int) -> float | None:
    """Returns when a process started. With that, a PID names the same process for good."""
    try:
        return psutil.Process(pid).create_time()
    except psutil.Error:
        return None


def _resume_if_stopped(process: psutil.Process) -> None:
    if process.status() == psutil.STATUS_STOPPED:
        process.resume()


def _alive(processes: Iterable[psutil.Process]) -> Iterator[psutil.Process]:
    for process in list(processes):
        with suppress(psutil.Error):
            # A process shows as a zombie once its main thread has ended. Its other threads hold its
            # locks and its GPU memory until they have ended too.
            has_a_thread = process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            if has_a_thread and process.is_running():
                yield process


def _oldest_first(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    return sorted(processes, key=lambda process: (process.create_time(), process.pid))
