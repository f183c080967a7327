"""What a launcher and its fork server send each other.

The launcher sends `Preload`, which gets a `Loaded`. Each `Fork` then gets the worker's PID, or None
if the fork has failed. Each `Reap` gets the worker's exit code.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..messages import ProcessSettings


@dataclass
class Preload:
    modules: Sequence[str]
    settings: ProcessSettings


@dataclass
class Loaded:
    #: Why the server must not be forked, as the end of a sentence. None if it may be.
    obstacle: str | None
    has_jax: bool


@dataclass
class Fork:
    """The worker's three descriptors follow it, and then those that are to become `streams`."""

    settings: ProcessSettings
    streams: Sequence[int]


@dataclass
class Reap:
    pid: int
