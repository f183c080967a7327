"""Finding and ending all the processes of a job."""

import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

from .._history.folder import JOB_VARIABLE

#: Seconds between asking a job to end and killing it.
GRACE = 10


class Family:
    """A process and its descendants, and whatever else has the job's token in its environment.

    The token finds a process that has put itself in the background and lost its parent.
    """

    def __init__(
        self, pid: int | None, started: float | None = None, token: str | None = None
    ) -> None:
        self._token = token
        self._known: set[psutil.Process] = set()
        with suppress(psutil.Error):
            root = psutil.Process(pid) if pid else None
            # The time of start is worked out from the clock, which may have been adjusted since.
            if root and (started is None or abs(root.create_time() - started) < 2):
                self._known.add(root)

    def members(self) -> list[psutil.Process]:
        if self._token:
            self._known.update(filter(self._has_token, psutil.process_iter()))
        children: dict[int, list[psutil.Process]] = {}
        for process in psutil.process_iter() if self._known else ():
            with suppress(psutil.Error):
                children.setdefault(process.ppid(), []).append(process)
        found = list(_alive(self._known))
        for process in found:
            found += [child for child in children.pop(process.pid, []) if child not in self._known]
        self._known = set(found) - {psutil.Process()}
        # The oldest first, or a shell would go on to its next command when its child is ended.
        return sorted(_alive(self._known), key=lambda process: (process.create_time(), process.pid))

    def terminate(self) -> None:
        for process in self.members():
            with suppress(psutil.Error):
                process.terminate()
                if process.status() == psutil.STATUS_STOPPED:  # Or it could not act on that.
                    process.resume()

    def is_gone(self) -> bool:
        return not any(_alive(self._known))

    def kill(self) -> None:
        for _ in range(3):  # One may have started another just before it was killed.
            if not (members := self.members()):
                return
            for process in members:
                with suppress(psutil.Error):
                    process.kill()

    def _has_token(self, process: psutil.Process) -> bool:
        with suppress(psutil.Error, OSError):
            return process.environ().get(JOB_VARIABLE, "").endswith(self._token or "?")
        return False


def end_all(families: list[Family], grace: float = GRACE) -> None:
    for family in families:
        family.terminate()
    deadline = time.monotonic() + grace
    while time.monotonic() < deadline and not all(family.is_gone() for family in families):
        time.sleep(0.02)
    for family in families:
        family.kill()


def _alive(processes: Iterable[psutil.Process]) -> Iterable[psutil.Process]:
    for process in list(processes):
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                yield process
