"""What a launcher and its worker say to each other.

The launcher sends `Start`. The worker answers with any number of `Waiting`, and then with `Ready`
or `Refused`. The launcher sends a `Call`, and the worker answers with `Returned` or `Raised`.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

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


class Ready(Message):
    """The worker has its lease."""


@dataclass
class Call(Message):
    #: As `packing` writes it.
    pickled: bytes
    #: Whether the function is to get the worker's `Channel` as a first argument.
    with_channel: bool = False


@dataclass
class Returned(Message):
    pickled: bytes


@dataclass
class Raised(Message):
    pickled: bytes
    traceback: str


class Refused(Raised):
    """The claim failed, so there was no call."""


class Ended(Message):
    """The other side has gone."""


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
