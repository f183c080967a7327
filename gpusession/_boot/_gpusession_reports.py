"""What a job's processes tell its launcher as they exit. Python 3.7 and later.

`gpusession run` does not read a command's output, so this is how it learns of an error. Each report
is a line of JSON, added to the file that ``GPUSESSION_JOB`` names.
"""

from __future__ import annotations

import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

#: A job's processes find the path of its token here. It marks them, and takes their reports.
JOB_VARIABLE = "GPUSESSION_JOB"
#: For the job's own use: its id in `gpusession history`.
JOB_ID_VARIABLE = "GPUSESSION_JOB_ID"
#: Seconds. An error that was printed longer before the end did not cause it.
JUST_BEFORE = 60
_LONGEST = 20000
_in_forks: list[Callable[[], None]] = []


def at_exit(action: Callable[[], None], *, in_forks: bool) -> None:
    """Has *action* called when the process exits, and with *in_forks* when its forks do.

    A forked worker of `multiprocessing` ends with `os._exit`, which runs no exit handlers.
    """
    atexit.unregister(action)
    atexit.register(action)
    if in_forks and action not in _in_forks and hasattr(os, "register_at_fork"):
        _in_forks.append(action)
        os.register_at_fork(after_in_child=lambda: _before_leaving(action))


def _before_leaving(action: Callable[[], None]) -> None:
    leave = os._exit

    def act_and_leave(status: int) -> None:
        try:
            action()
        finally:
            leave(status)

    os._exit = act_and_leave  # type: ignore[assignment]


def report(**fields: object) -> None:
    path = os.environ.get(JOB_VARIABLE)
    if path:
        import json

        try:
            with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
                file.write(json.dumps({"time": time.time(), **fields}).encode() + b"\n")
        except OSError:
            pass


def describe_error(error: BaseException) -> str:
    """Returns an error and those that it was raised from, but not one that it merely followed."""
    import traceback

    chain = [error]
    while chain[-1].__cause__ is not None and len(chain) < 20:
        chain.append(chain[-1].__cause__)
    lines = (line for e in chain for line in traceback.format_exception_only(type(e), e))
    return "".join(line[:_LONGEST] for line in lines)


class StderrTail:
    """Keeps the end of what Python writes to stderr.

    Hydra and many scripts catch an error only to print it and exit.
    """

    def __init__(self) -> None:
        self.text, self.written_at = "", 0.0
        self._stream = sys.stderr
        if self._stream is not None:
            self._write = self._stream.write
            self._stream.write = self._write_and_keep  # type: ignore[method-assign]

    def recent_text(self) -> str:
        return self.text if time.time() - self.written_at < JUST_BEFORE else ""

    def stop(self) -> None:
        """Puts the stream's own method back, unless the program has since replaced ours."""
        if self._stream is not None and self._stream.write == self._write_and_keep:
            del self._stream.write
            if self._stream.write != self._write:  # It had been replaced before we came.
                self._stream.write = self._write  # type: ignore[method-assign]

    def _write_and_keep(self, text: str) -> int:
        count = self._write(text)
        self.text, self.written_at = (self.text + text)[-_LONGEST // 4 :], time.time()
        return count


class ErrorReporter:
    """Reports the uncaught error of this process. With *reads_stderr*, else its last output."""

    def __init__(self, *, reads_stderr: bool) -> None:
        self._stderr = StderrTail() if reads_stderr else None
        self._began = time.time()

    def report(self) -> None:
        error = getattr(sys, "last_value", None)
        if isinstance(error, Exception):
            import traceback

            text = "".join(traceback.format_exception(type(error), error, None))[-_LONGEST:]
            report(error=text, ending=describe_error(error))
        elif self._stderr:
            report(stderr=self._stderr.text, time=self._stderr.written_at, began=self._began)
