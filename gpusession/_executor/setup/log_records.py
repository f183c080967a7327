"""A task's log records, on their way to a handler in the script. Each is one line of JSON."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress


class RecordSender(logging.Handler):
    """In the task, and in its forks."""

    def __init__(self, fd: int, number: int, level: int) -> None:
        super().__init__(level)
        self._fd, self._number = fd, number

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # This sets `message`, and the text of any exception.
            fields = {**vars(record), "msg": record.message, "args": None, "exc_info": None}
            line = json.dumps([self._number, fields], default=str, skipkeys=True)
            with open(self._fd, "wb", closefd=False) as pipe:
                pipe.write(line.encode() + b"\n")
        except Exception:
            self.handleError(record)


class RecordReceiver:
    """In the script. It is written to like a stream."""

    def __init__(self, handlers: Sequence[logging.Handler]) -> None:
        self._handlers = handlers
        self._unfinished = ""

    def write(self, text: str) -> None:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in lines:
            with suppress(json.JSONDecodeError):  # Long lines of two forks can be mixed.
                number, fields = json.loads(line)
                self._handlers[number].handle(logging.makeLogRecord(fields))

    def flush(self) -> None:
        """Each handler flushes when it sees fit."""
