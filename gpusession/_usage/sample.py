"""What the monitor keeps of one status: who holds how much of each GPU, and who waits."""

from collections import defaultdict
from collections.abc import Mapping
from operator import add
from typing import NamedTuple

from .._core.text import inert
from .._status import GpuStatus, LeaseStatus, Status

#: Stands for whoever cannot be named, such as a process in another container.
UNKNOWN_USER = "(unknown)"
#: The kinds of outsider that are somebody's work, unlike the display and an MPS server.
_UNLEASED_KINDS = ("compute", "released")


class Holding(NamedTuple):
    """What one user holds of one GPU: in bytes, in GPUs, or over time in GPU-seconds."""

    #: Each lease counts with its budget, or with its use if that is more.
    leased: float = 0
    #: The part of `leased` whose leases are idle.
    idle: float = 0
    unleased: float = 0
    #: The use and the budgets of those leases whose use can be measured.
    used: float = 0
    measured: float = 0

    def plus(self, other: "Holding") -> "Holding":
        return Holding(*map(add, self, other))

    def times(self, factor: float) -> "Holding":
        return Holding(*(value * factor for value in self))


class GpuName(NamedTuple):
    index: int  # type: ignore[assignment]
    uuid: str
    name: str


class Sample(NamedTuple):
    time: float
    #: Each user's holding in GPUs. A GPU that did not answer has None.
    gpus: Mapping[GpuName, Mapping[str, Holding] | None]
    #: The users who have a request in the line.
    waiting: frozenset[str] = frozenset()


def sample_of(status: Status) -> Sample:
    assert status.time is not None
    gpus = {GpuName(gpu.index, gpu.uuid, gpu.name): _shares_by_user(gpu) for gpu in status.gpus}
    waiting = frozenset(user_name(waiter.user) for waiter in status.queue if not waiter.stopped)
    return Sample(status.time, gpus, waiting)


def bytes_by_user(gpu: GpuStatus) -> dict[str, Holding]:
    holdings: defaultdict[str, Holding] = defaultdict(Holding)
    for lease in gpu.leases:
        if lease.parked_seconds is None:
            user = user_name(lease.user)
            holdings[user] = holdings[user].plus(_of_lease(lease, gpu))
    for outsider in gpu.outsiders:
        if outsider.kind in _UNLEASED_KINDS and outsider.used:
            user = user_name(outsider.user)
            holdings[user] = holdings[user].plus(Holding(unleased=outsider.used))
    return dict(holdings)


def user_name(user: str | None) -> str:
    return inert(user) if user else UNKNOWN_USER


def _shares_by_user(gpu: GpuStatus) -> dict[str, Holding] | None:
    capacity = gpu.capacity
    if not capacity:
        return None
    return {user: holding.times(1 / capacity) for user, holding in bytes_by_user(gpu).items()}


def _of_lease(lease: LeaseStatus, gpu: GpuStatus) -> Holding:
    # A lease of the whole card is above the capacity if the display has grown since its grant.
    held = min(max(lease.memory, lease.used or 0), gpu.capacity or 0)
    return Holding(
        leased=held,
        idle=0 if lease.idle_seconds is None else held,
        used=lease.used or 0,
        measured=0 if lease.used is None else lease.memory,
    )
