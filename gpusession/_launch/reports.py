"""What a job's processes have reported through its token, and what the job has printed."""

import json
import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from .._boot._gpusession_reports import JUST_BEFORE
from .._core.lifecycle import error_line
from .._core.out_of_memory import last_error

#: Errors by which one process only passes on that another has failed.
_RELAYED = (
    r"[\w.]*(ChildFailed|CalledProcess|ProcessExited|DistBackend|DistNetwork)(Error|Exception)"
)
#: The most bytes that are read of the reports, and of each end of the output.
_MOST_REPORTS, _MOST_OUTPUT = 2**22, 2**19

Report = dict[str, Any]


class Output(NamedTuple):
    """The beginning and the end of what a command has written, if that went to a file."""

    text: str = ""
    #: Whether its last line was written just before the end.
    is_recent: bool = False


class OutputFile:
    """Notes how long the file behind a descriptor is, in order to read what is added to it."""

    def __init__(self, fd: int) -> None:
        self._path, self._start = f"/proc/self/fd/{fd}", 0
        with suppress(OSError):
            self._start = os.stat(self._path).st_size

    def read(self) -> Output:
        if not os.path.isfile(self._path):
            return Output()
        with suppress(OSError), open(self._path, "rb") as file:
            status = os.fstat(file.fileno())
            file.seek(self._start)
            head = file.read(_MOST_OUTPUT)
            file.seek(max(file.tell(), status.st_size - _MOST_OUTPUT))
            text = (head + file.read(_MOST_OUTPUT)).decode(errors="replace")
            return Output(text, time.time() - status.st_mtime < JUST_BEFORE)
        return Output()


class Reports:
    """Takes the reports that are in a token, and leaves it empty for the next attempt."""

    def __init__(self, token_path: str | None) -> None:
        self._reports = _take(token_path) if token_path else []
        recent = [report for report in self._reports if time.time() - report["time"] < JUST_BEFORE]
        self._is_relayed = any(re.match(_RELAYED, r.get("ending", "")) for r in recent)
        errors = [r for r in recent if _error_of(r) and not re.match(_RELAYED, _error_of(r))]
        #: The report of the last process that had anything to say, unless the job went on.
        self._last = max(errors, key=lambda report: report["time"], default=None)
        if self._last and any(r.get("began", 0) > self._last["time"] for r in self._reports):
            self._last = {"stderr": ""}

    def marks(self) -> list[tuple[str, int, int, int]]:
        """Returns the high-water marks of the processes' frameworks."""
        return [tuple(mark) for report in self._reports for mark in report.get("marks", ())]

    def largest_part(self) -> int:
        """Returns the size of the largest sub-lease that a process has asked for."""
        return max((int(report.get("part", 0)) for report in self._reports), default=0)

    def pipeline_failure(self) -> int:
        """Returns the exit code of the first command that has failed inside a pipeline, or 0."""
        return next((int(r["pipeline"]) for r in self._reports if "pipeline" in r), 0)

    def uncaught_error(self) -> str | None:
        """Returns the exception with which one of the processes has ended, last of all."""
        return self._last.get("ending") if self._last else None

    def error_line(self, output: Output) -> str | None:
        """Returns the line of the job's exception, or else the last line that it has printed."""
        raised = [report["ending"] for report in self._reports if "ending" in report]
        if raised and self.pipeline_failure():  # The line may have gone on for long after it.
            return error_line(self.uncaught_error() or raised[-1])
        if uncaught := self.uncaught_error():
            return error_line(uncaught)
        printed = output.text or (self._last or {}).get("stderr", "")
        lines = (line.strip() for line in reversed(printed.splitlines()))
        last = next((line for line in lines if line and not line.startswith("gpusession:")), "")
        if not last and raised:
            return error_line(raised[-1])
        return error_line(last)

    def cause(self, output: Output) -> str | None:
        """Returns the likeliest cause that `explain` finds."""
        from .._explain import explain

        texts = [output.text, *(report.get("error", "") for report in self._reports)]
        causes = [cause.cause for cause in explain("\n".join(texts))]
        if self._last and self.uncaught_error():
            # The log may choose among that error's causes, but also has errors that were handled.
            own = [cause.cause for cause in explain(self._last["error"])]
            causes = [cause for cause in causes if cause in own] + own
        return next(iter(causes), None)

    def ran_out_of_memory(self, code: int, output: Output, is_own: Callable[[str], bool]) -> bool:
        """Returns whether the last thing that the job said is an error for which *is_own* holds."""
        signal_number = -code if code < 0 else code - 128
        if 0 < signal_number < 32 and signal_number != signal.SIGABRT:
            return False  # It was killed. Only C++ code aborts because of an uncaught error.
        uncaught = self.uncaught_error()
        if code == 0 and not uncaught:  # With an error, 0 is the code of a script's `| tee`.
            return False
        last_errors = [_error_of(self._last)] if self._last else []
        if output.text and not self._is_relayed:
            printed = last_error(output.text) if output.is_recent else ""
            # The last line of an exception that has several need not name it.
            if not uncaught or printed.partition("\n")[0][-40:] not in uncaught:
                last_errors.append(printed)
        return bool(last_errors) and all(map(is_own, last_errors))


def _error_of(report: Report) -> str:
    return str(report.get("ending") or last_error(report.get("stderr", "")))


def _take(token_path: str) -> list[Report]:
    reports = []
    with suppress(OSError), open(token_path, "r+b") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _MOST_REPORTS))
        for line in file:
            with suppress(ValueError, TypeError):  # A process was killed, or the disk was full.
                reports.append({"time": 0, **json.loads(line)})
        file.truncate(0)
    return reports
