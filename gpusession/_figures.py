"""The figures that a session returns. Users' pickles name this module, so it cannot move."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    """One GPU of a session."""

    index: int
    uuid: str
    name: str
    #: The budget in bytes.
    memory: int


@dataclass(frozen=True)
class Usage:
    """The memory use of a session, in bytes, on its busiest GPU.

    A figure is None where NVML cannot give it, and `note` then says why.
    """

    current: int | None
    peak: int | None
    budget: int | None
    note: str | None = None
