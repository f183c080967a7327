"""What a launcher and its worker say to each other.

The launcher sends `Start`. The worker answers with any number of `Waiting`, and then with `Ready`
or `Refused`. The launcher sends a `Call`, and the worker answers with `Returned` or `Raised`.

To a fork server it sends `Preload`, which gets `Ready` or `Unsafe`. Each `Fork` and `Reap` then
gets a `Number`.
"""

import os
import socket
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from types import MappingProxyType
from typing import Any, NamedTuple

from .._core.model import Lease
from .._core.request import Request
from .._os.descriptors import Descriptor
from .._os.files import current_folder


class Surroundings(NamedTuple):
    """What a worker takes over from its launcher, as it was at one moment."""

    env: Mapping[str, str]
    folder: str | None
    path: list[str]
    argv: list[str]

    @staticmethod
    def now(env: Mapping[str, str]) -> "Surroundings":
        return Surroundings(dict(env), current_folder(), list(sys.path), list(sys.argv))


class Message:
    pass


@dataclass
class Start(Message):
    #: None if the call is left to claim for itself.
    request: Request | None
    path: list[str]
    argv: list[str]
    #: The launcher's PID. It is not the parent of a worker that a fork server has started.
    launcher: int


@dataclass
class Waiting(Message):
    headline: str
    details: Sequence[str]
    brief: str


@dataclass
class Ready(Message):
    """The worker has its lease."""

    #: What the history keeps of that lease.
    summary: Mapping[str, Any]
    lease: Lease | None = None


class GaveBack(Message):
    """The launcher was stopped before its `Call`. After that, the worker claims again."""


@dataclass
class Call(Message):
    """The parcel holds it, as `packing` writes it."""

    #: Whether the function is to get the worker's `Channel` as a first argument.
    with_channel: bool = False
    #: The path of the task's token, which marks its processes and takes their reports.
    token: str | None = None


class Answer(Message):
    summary: Mapping[str, Any] = MappingProxyType({})
    #: How long the call took, and how much of that went into importing each framework.
    seconds = 0.0
    imports: Mapping[str, float] = MappingProxyType({})


class Returned(Answer):
    """The parcel holds the pickled result."""


class Raised(Answer):
    """The parcel holds a pickled pair: the pickled exception, and its traceback as text."""

    #: The name of the exception's class.
    kind = ""
    ran_out_of_memory = False
    #: Whether ``mem="auto"`` has more for another attempt.
    deserves_more = False


class Refused(Raised):
    """The claim failed, so there was no call."""


class Ended(Message):
    """The other side has gone."""


@dataclass
class Preload(Message):
    modules: Sequence[str]
    surroundings: Surroundings


@dataclass
class Unsafe(Message):
    #: Why the server cannot be forked, as the end of a sentence.
    why: str


@dataclass
class Fork(Message):
    """The worker's three descriptors follow it, and then those that are to become `streams`."""

    surroundings: Surroundings
    streams: Sequence[int]


@dataclass
class Reap(Message):
    pid: int


@dataclass
class Number(Message):
    """A PID or an exit code. None if the fork has failed."""

    value: int | None


class Parcel:
    """A file that both sides have open. Through a socket, a large value would block its sender
    for as long as the other side is stopped, and so keep the lease.
    """

    def __init__(self, fd: int) -> None:
        self.descriptor = Descriptor(int, fd)

    def put(self, pieces: Iterable[bytes]) -> None:
        with open(self.descriptor.fd, "r+b", closefd=False) as file:
            file.seek(0)
            file.truncate()
            file.writelines(pieces)

    def take(self) -> bytes:
        with open(self.descriptor.fd, "r+b", closefd=False) as file:
            file.seek(0)
            data = file.read()
            file.truncate(0)
            return data


class Channel(Connection):
    """One end of the exchange, on a descriptor that no forked child keeps."""

    def __init__(self, fd: int) -> None:
        self.descriptor = Descriptor(int, fd)
        super().__init__(fd)
        if sys.platform != "win32":  # The program may have set a default time-out for sockets.
            os.set_blocking(fd, True)

    def tell(self, message: Message, fds: Sequence[int] = ()) -> None:
        with suppress(OSError):  # The other side's death is seen at the next read.
            self.send(message)
            if fds and sys.platform != "win32":
                with self._socket() as duplicate:
                    socket.send_fds(duplicate, [b"!"], fds)

    def hear_descriptors(self) -> list[int]:
        if sys.platform == "win32":
            raise NotImplementedError
        with self._socket() as duplicate:
            return socket.recv_fds(duplicate, 1, 16)[1]

    def hear(self) -> Message:
        try:
            message: Message = self.recv()
        except TimeoutError:  # It comes from an alarm of the user's.
            raise
        except (EOFError, OSError):
            return Ended()
        return message

    def _socket(self) -> socket.socket:
        duplicate = socket.socket(fileno=os.dup(self.fileno()))
        duplicate.setblocking(True)
        return duplicate

    def _close(self) -> None:
        """The descriptor is closed by its owner, and never by the garbage collector."""
