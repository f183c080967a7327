"""What gpusession asks of a scheduler or launcher. By default it has decided nothing."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._core import visibility
from .._core.model import Card, Limit


class Rank(NamedTuple):
    local: int
    #: How many ranks there are on this machine.
    peers: int


class Assignment(NamedTuple):
    """A scheduler's decision, in terms of a request."""

    #: The scheduler's own settings that an error should point to.
    advice: str
    #: Exactly these GPUs, if it has named some.
    cards: Sequence[Card] = ()
    #: With no `mem`, its part of the GPU or of the job's limit, and why if that may surprise.
    share: float | None = None
    why_shared: str = ""
    #: Its place among the tasks on this machine, if there are several.
    task: Rank | None = None
    #: Why `mem` must be given, if it must.
    needs_mem: str = ""
    #: What to do if the process is bound to another GPU than these.
    reselection_fix: str = ""


class Scheduler:
    #: Whether it writes ``CUDA_VISIBLE_DEVICES`` and may deny access to the other GPUs.
    manages_devices = False
    #: Whether its decisions hold on simulated GPUs too.
    applies_to_simulation = False
    #: Of several assignments, that of the scheduler which runs inside the others counts.
    depth = 0

    def is_present(self) -> bool:
        return False

    def device_list(self, cards: Sequence[Card]) -> str | None:
        """``CUDA_VISIBLE_DEVICES`` as it should be read here."""
        return os.environ.get("CUDA_VISIBLE_DEVICES")

    def numbering(self, cards: Sequence[Card]) -> Sequence[Card] | None:
        """The cards in the order of that list's indices, or None if only CUDA can say."""
        return visibility.cuda_order(cards, os.environ.get("CUDA_DEVICE_ORDER"))

    def allowed(self, cards: Sequence[Card]) -> Sequence[Card]:
        """The cards that this process may use, whatever that list says."""
        return cards

    def why_hidden(self) -> str:
        return f"hidden by CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')!r}"

    def why_no_gpu(self) -> tuple[str, str] | None:
        """The problem and its fix, if it has given this job no GPU."""
        return None

    def assignment(self, cards: Sequence[Card], count: int) -> Assignment | None:
        return None

    def limits(self, cards: Sequence[Card], outer: Mapping[str, str]) -> Sequence[Limit]:
        """*outer* is the environment as it was before any session."""
        return ()

    def allocation(self) -> str:
        """If it ends this process's descendants with a job of its own, that job in words."""
        return ""

    def rank(self) -> Rank | None:
        return None

    def settings(self) -> dict[str, str | None]:
        """Variables that a session sets for its children."""
        return {}

    def task(self) -> object:
        """If it reuses this process, something that tells the current task from others."""
        return None
