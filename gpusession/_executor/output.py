"""A task's output, shown as it is printed.

A worker inherits the descriptors of the standard streams. Where the script has put another object
in `sys.stdout` or `sys.stderr`, as a notebook does, the worker writes to a pipe instead, and a
thread of the launcher passes that on.
"""

import codecs
import io
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

from .._os.descriptors import Descriptor

_DESCRIPTORS = {"stdout": 1, "stderr": 2}
#: The name of the pipe for log records, beside those of the two streams.
LOG = "log"


class Destination(Protocol):
    def write(self, text: str, /) -> object: ...

    def flush(self) -> object: ...


def replaced_streams() -> dict[str, Destination]:
    """Flushes the others, so that what the script has printed comes before a task's output."""
    replaced = {}
    for name in _DESCRIPTORS:
        stream = getattr(sys, name)
        if stream is not getattr(sys, f"__{name}__") and stream is not None:
            replaced[name] = stream
        else:
            with suppress(AttributeError, OSError, ValueError):  # It is missing or closed.
                stream.flush()
    return replaced


class Relay:
    """Copies what comes through a pipe to a destination, until every writer has closed it."""

    def __init__(self, destination: Destination) -> None:
        self._reading, self.writing = (Descriptor(int, fd) for fd in os.pipe())
        self._destination = destination
        self._thread = threading.Thread(target=self._copy, name="gpusession-output", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._reading.close()
            self.writing.close()
            raise

    def finish(self) -> None:
        """It does not wait for long, since a process that the task has left may keep the pipe."""
        self._thread.join(5)

    def _copy(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        with self._reading:
            while data := os.read(self._reading.fd, 65536):
                with suppress(Exception):  # The task would block if nobody went on reading.
                    self._destination.write(decoder.decode(data))
                    self._destination.flush()


def connect(pipes: Mapping[str, int]) -> None:
    """In the worker. *pipes* has the descriptor of each stream that is relayed."""
    for fd in pipes.values():
        os.set_inheritable(fd, False)
    for name, fd in _DESCRIPTORS.items():
        stream = getattr(sys, f"__{name}__")
        if not isinstance(stream, io.TextIOWrapper) or stream.closed:
            continue
        stream.reconfigure(line_buffering=True)
        if name in pipes:
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
            os.dup2(pipes[name], fd)
            os.close(pipes[name])
