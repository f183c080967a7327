"""What a session tells about itself. Users' pickles name this module, so it cannot move."""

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
    """Bytes on the busiest GPU of a session. None where NVML cannot say, and `note` says why."""

    current: int | None
    peak: int | None
    budget: int | None
    note: str | None = None
