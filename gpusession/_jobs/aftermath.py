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
    def __init__(self, reports: bytes, output: bytes) -> None:
        self._output = output
        self._reports = list(_parse(reports))
        self._recent = [r for r in self._reports if time.time() - r["time"] < JUST_BEFORE]
        errors = (r for r in reversed(self._recent) if "ending" in r)
        #: The report of the uncaught exception that has ended it.
        self._fatal = next((r for r in errors if not re.match(_RELAYED, r["ending"])), None)

    def marks(self) -> list[tuple[str, int, int]]:
        return [(gpu, used, pool) for r in self._reports for gpu, used, pool in r.get("marks", ())]

    def cause(self) -> str | None:
        from .._explain import explain

        errors = [report.get("error", "").encode(errors="replace") for report in self._reports]
        causes = [cause.cause for cause in explain(b"\n".join([self._output, *errors]))]
        if (
            self._fatal
        ):  # The log may choose among its causes, but also has errors that were handled.
            own = [cause.cause for cause in explain(self._fatal["error"])]
            causes = [cause for cause in causes if cause in own] + own
        return next(iter(causes), None)

    def ran_out_of_memory(self, code: int, grant: Grant) -> bool:
        """Only if that is the last thing that it said. C++ code aborts on an uncaught error."""
        if code < 0 and code != -signal.SIGABRT:
            return False
        if self._fatal:
            return ran_out_of_memory(self._fatal["ending"], grant)
        outputs = [self._output.decode(errors="replace")] if self._output else []
        outputs = outputs or [report["stderr"] for report in self._recent if "stderr" in report]
        return any(ran_out_of_memory(last_error(output), grant) for output in outputs)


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
