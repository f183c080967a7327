"""What real and simulated GPUs have in common. The defaults suit GPUs that have no driver."""

from collections.abc import Callable, Sequence
from typing import Any

from .._core.model import Card, Reading


class Gpus:
    """The source of a machine's cards and of their readings."""

    simulated: bool
    #: While this process is parked, what asks the driver in its place.
    relay: Callable[..., Any] | None = None

    def cards(self) -> list[Card]:
        raise NotImplementedError

    def read(self, card: Card) -> Reading | None:
        """Read a card's memory and processes. Return None if it does not answer."""
        raise NotImplementedError

    def inherited(self, cards: Sequence[Card]) -> Sequence[Card]:
        """List the cards that this process's environment leaves visible."""
        return cards

    def bound(self, cards: Sequence[Card]) -> list[Card] | None:
        """List the cards on which CUDA has started in this process. Return None if it has not."""
        return None

    def working(self, card: Card, since: float) -> dict[int, float] | None:
        """Tell for what share of the time each PID has worked since a Unix time, if that is known.

        A quiet card goes on sampling the last process that has used it, at 0%.
        """
        return None

    def is_persistent(self, card: Card) -> bool:
        """Whether the driver keeps the card ready while no process uses it."""
        return True

    def distance(self, a: str, b: str) -> int:
        """Return 0 for two GPUs with NVLink, 1 for a PCIe switch, and 2 for anything else."""
        return 2

    def driver_version(self) -> str | None:
        return None

    def driver_cuda(self) -> tuple[int, int] | None:
        """Return the newest version of CUDA that the driver runs."""
        return None
