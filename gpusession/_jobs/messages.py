"""What a launcher and its worker say to each other.

The launcher sends `Start`. The worker answers with any number of `Waiting`, and then with `Ready`
or `Refused`. The launcher sends a `Call`, and the worker answers with `Returned` or `Raised`.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from types import MappingProxyType
from typing import Any

from .._core.model import Lease
from .._core.request import Request
from .._os.descriptors import Descriptor


class Message:
    pass


@dataclass
class Start(Message):
    #: None if the call is left to claim for itself.
    request: Request | None
    path: list[str]
    argv: list[str]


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


@dataclass
class Call(Message):
    """The parcel holds it, as `packing` writes it."""

    #: Whether the function is to get the worker's `Channel` as a first argument.
    with_channel: bool = False
    #: The path of the task's token, which marks its processes and takes their reports.
    token: str | None = None


class Answer(Message):
    summary: Mapping[str, Any] = MappingProxyType({})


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

    def tell(self, message: Message) -> None:
        with suppress(OSError):  # The other side's death is seen at the next read.
            self.send(message)

    def hear(self) -> Message:
        try:
            message: Message = self.recv()
        except TimeoutError:  # It comes from an alarm of the user's.
            raise
        except (EOFError, OSError):
            return Ended()
        return message

    def _close(self) -> None:
        """The descriptor is closed by its owner, and never by the garbage collector."""
