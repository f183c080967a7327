"""The base class of schedulers and launchers, and the types of their decisions."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._core import visibility
from .._core.model import Card, Limit


class Rank(NamedTuple):
    """A process's place among those that a launcher has started on this machine."""

    local: int
    #: How many ranks there are on this machine.
    peers: int


class Assignment(NamedTuple):
    """A scheduler's decision, in terms of a request."""

    #: The scheduler's own settings that an error should point to.
    advice: str
    #: Exactly these GPUs, if it has named some.
    cards: Sequence[Card] = ()
    #: With no `mem`, its part of the GPU or of the job's limit.
    share: float | None = None
    #: Why it has only that part, if that may surprise the user.
    why_shared: str = ""
    #: Its place among the tasks on this machine, if there are several.
    task: Rank | None = None
    #: Why `mem` must be given, if it must.
    needs_mem: str = ""
    #: What to do if the process is bound to another GPU than these.
    reselection_fix: str = ""


class Scheduler:
    """Tells what one scheduler or launcher has decided. By default it has decided nothing."""

    #: Whether it writes ``CUDA_VISIBLE_DEVICES`` and may deny access to the other GPUs.
    manages_devices = False
    #: Whether its decisions hold on simulated GPUs too.
    applies_to_simulation = False
    #: Of several assignments, that of the scheduler which runs inside the others counts.
    depth = 0

    def is_present(self) -> bool:
        """Return whether this process runs under the scheduler."""
        return False

    def device_list(self, cards: Sequence[Card]) -> str | None:
        """Return ``CUDA_VISIBLE_DEVICES`` as it should be read under this scheduler."""
        return os.environ.get("CUDA_VISIBLE_DEVICES")

    def numbering(self, cards: Sequence[Card]) -> Sequence[Card] | None:
        """Return the cards in the order of the device list's indices.

        Return None if only CUDA can tell the order.
        """
        return visibility.cuda_order(cards, os.environ.get("CUDA_DEVICE_ORDER"))

    def allowed(self, cards: Sequence[Card]) -> Sequence[Card]:
        """Return the cards that this process may use, whatever the device list says."""
        return cards

    def why_hidden(self) -> str:
        """Return the reason to give for a card that this process may not use."""
        return f"hidden by CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')!r}"

    def why_no_gpu(self) -> tuple[str, str] | None:
        """Return the problem and its fix, if the scheduler has given this job no GPU."""
        return None

    def assignment(self, cards: Sequence[Card], count: int) -> Assignment | None:
        """Return what the scheduler has decided for a request of *count* GPUs, if anything."""
        return None

    def limits(self, cards: Sequence[Card], outer: Mapping[str, str]) -> Sequence[Limit]:
        """Return the scheduler's limits on GPU memory.

        *outer* is the environment as it was before any session.
        """
        return ()

    def allocation(self) -> str:
        """Name the scheduler's job, if the end of that job kills this process's descendants."""
        return ""

    def rank(self) -> Rank | None:
        """Return this process's rank, if it is one of a distributed job."""
        return None

    def settings(self) -> dict[str, str | None]:
        """Return the variables that a session sets for its children."""
        return {}

    def task(self) -> object:
        """Return an identifier of the current task, if the scheduler reuses this process."""
        return None
