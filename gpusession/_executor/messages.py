"""What a launcher and its worker send each other.

The launcher sends `Start`. The worker sends any number of `Waiting`, and then `Ready` or `Refused`.
The launcher sends a `Call`, and the worker sends its `Result`.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._core.lifecycle import Ending
from .._core.model import Lease
from .._core.request import Request
from .._os.descriptors import Descriptor
from .._os.files import current_folder
from .._store.jobs import LeaseFigures


class ProcessSettings(NamedTuple):
    """What a worker takes over from its launcher, as it was at one moment."""

    env: Mapping[str, str]
    folder: str | None
    path: list[str]
    argv: list[str]

    @staticmethod
    def now(env: Mapping[str, str]) -> ProcessSettings:
        return ProcessSettings(dict(env), current_folder(), list(sys.path), list(sys.argv))


@dataclass
class Start:
    #: None if the call is left to claim for itself.
    request: Request | None
    folder: str | None
    path: list[str]
    argv: list[str]
    #: The launcher's PID. It is not the parent of a worker that a fork server has started.
    launcher: int


@dataclass
class Waiting:
    headline: str
    details: Sequence[str]
    brief: str


@dataclass
class Ready:
    """The worker has its lease, if it was to claim one."""

    lease: Lease | None = None
    figures: LeaseFigures | None = None


class Refused:
    """The claim has failed. The shared file holds the error, as for a `Result`."""


class GaveBack:
    """The launcher was stopped just after the grant, so the worker has left without the call."""


@dataclass
class Call:
    """The shared file holds the call, as `pickling` writes it."""

    #: Whether the function is to get the worker's `Channel` as a first argument.
    with_channel: bool = False
    #: The path of the task's token, which marks its processes and takes their reports.
    token: str | None = None
    #: The task's id in the store, if it could be recorded.
    job_id: int | None = None
    #: The pickled `Setup` of the script.
    setup: bytes | None = None
    #: The names of the pipes for output, whose descriptors follow this message.
    pipes: Sequence[str] = ()
    #: The folder in which the sweep's JAX tasks share their compilations.
    compilation_cache: str | None = None


@dataclass
class Result:
    """The shared file holds the pickled value, or else the pickled exception and its traceback."""

    has_raised: bool
    ending: Ending
    figures: LeaseFigures | None = None
    #: How long the call took, and how much of that went into importing each framework.
    seconds: float = 0
    imports: Mapping[str, float] = field(default_factory=dict)


class SharedFile:
    """A file that both sides have open, for values that may be large.

    Through a socket, such a value would block its sender for as long as the other side is stopped,
    and so keep the lease.
    """

    def __init__(self, fd: int) -> None:
        self.descriptor = Descriptor(int, fd)

    @staticmethod
    def create() -> SharedFile:
        if sys.platform == "linux" and hasattr(os, "memfd_create"):
            return SharedFile(os.memfd_create("gpusession"))
        with tempfile.TemporaryFile() as file:
            return SharedFile(os.dup(file.fileno()))

    def put(self, chunks: Iterable[bytes]) -> None:
        with open(self.descriptor.fd, "r+b", closefd=False) as file:
            file.seek(0)
            file.truncate()
            file.writelines(chunks)

    def take(self) -> bytes:
        with open(self.descriptor.fd, "r+b", closefd=False) as file:
            file.seek(0)
            data = file.read()
            file.truncate(0)
            return data
