"""What can be known about a command that has ended: from its processes' reports, and its output."""

import json
import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .._claim.grant import Grant
from .._claim.lessons import JUST_BEFORE, last_error, ran_out_of_memory

#: Errors by which one process only passes on that another has failed.
_RELAYED = (
    r"[\w.]*(ChildFailed|CalledProcess|ProcessExited|DistBackend|DistNetwork)(Error|Exception)"
)


class Aftermath:
    def __init__(
        self, reports: bytes, output: bytes = b"", *, output_is_recent: bool = True
    ) -> None:
        self._output, self._output_is_recent = output, output_is_recent
        self._reports = list(_parse(reports))
        recent = [r for r in self._reports if time.time() - r["time"] < JUST_BEFORE]
        self._is_relayed = any(re.match(_RELAYED, r.get("ending", "")) for r in recent)
        said = (r for r in recent if _words_of(r) and not re.match(_RELAYED, _words_of(r)))
        #: The report of the last process that had anything to say, unless the job went on.
        self._last = max(said, key=lambda report: report["time"], default=None)
        if self._last and any(r.get("began", 0) > self._last["time"] for r in self._reports):
            self._last = {"stderr": ""}
        #: Whether one of its processes has ended with an uncaught exception, last of all.
        self.has_raised = "ending" in (self._last or {})

    def marks(self) -> list[tuple[str, int, int, int]]:
        return [tuple(mark) for report in self._reports for mark in report.get("marks", ())]

    def largest_part(self) -> int:
        return max((int(report.get("part", 0)) for report in self._reports), default=0)

    def hidden_failure(self) -> int:
        """The exit code of the first command that has failed inside a pipeline, or 0."""
        return next((int(r["pipeline"]) for r in self._reports if "pipeline" in r), 0)

    def cause(self) -> str | None:
        from .._explain import explain

        errors = [report.get("error", "").encode(errors="replace") for report in self._reports]
        causes = [cause.cause for cause in explain(b"\n".join([self._output, *errors]))]
        if self._last and self.has_raised:
            # The log may choose among that error's causes, but also has errors that were handled.
            own = [cause.cause for cause in explain(self._last["error"])]
            causes = [cause for cause in causes if cause in own] + own
        return next(iter(causes), None)

    def ran_out_of_memory(self, code: int, grant: Grant) -> bool:
        """Only if that is the last thing that it said. C++ code aborts on an uncaught error."""
        by_signal = -code if code < 0 else code - 128
        if 0 < by_signal < 32 and by_signal != signal.SIGABRT:
            return False
        if code == 0 and not self.has_raised:  # With an error, it is the code of a `| tee`.
            return False
        witnesses = [_words_of(self._last)] if self._last else []
        if self._output and not self._is_relayed:
            printed = last_error(self._output.decode(errors="replace")) * self._output_is_recent
            # The last line of an exception that has several need not name it.
            if not self.has_raised or printed.partition("\n")[0][-40:] not in witnesses[0]:
                witnesses.append(printed)
        return bool(witnesses) and all(ran_out_of_memory(words, grant) for words in witnesses)


def _words_of(report: dict[str, Any]) -> str:
    return str(report.get("ending") or last_error(report.get("stderr", "")))


def was_written_lately(fd: int) -> bool:
    with suppress(OSError):
        return time.time() - os.fstat(fd).st_mtime < JUST_BEFORE
    return False


def size_of(fd: int) -> int:
    with suppress(OSError):
        return os.fstat(fd).st_size
    return 0


def written_to(fd: int, start: int) -> bytes:
    """The beginning and the end of what a command has written, if that went to a file."""
    path, most = f"/proc/self/fd/{fd}", 2**19
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                file.seek(start)
                head = file.read(most)
                file.seek(max(file.tell(), size_of(fd) - most))
                return head + file.read(most)
    return b""


def _parse(reports: bytes) -> Iterator[dict[str, Any]]:
    for line in reports.splitlines():
        with suppress(ValueError, TypeError):  # A process was killed, or the disk was full.
            yield {"time": 0, **json.loads(line)}
