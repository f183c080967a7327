"""What real and simulated GPUs have in common. The defaults suit GPUs that have no driver."""

from collections.abc import Callable, Sequence
from typing import Any

from .._core.model import Card, Reading


class Gpus:
    simulated: bool
    #: While this process is parked, what asks the driver in its place.
    relay: Callable[..., Any] | None = None

    def cards(self) -> list[Card]:
        raise NotImplementedError

    def read(self, card: Card) -> Reading | None:
        """None if the card does not answer."""
        raise NotImplementedError

    def inherited(self, cards: Sequence[Card]) -> Sequence[Card]:
        """The cards that this process's environment leaves visible."""
        return cards

    def bound(self, cards: Sequence[Card]) -> list[Card] | None:
        """The cards on which CUDA has started in this process, or None if it has not."""
        return None

    def working(self, card: Card, since: float) -> dict[int, bool] | None:
        """For each PID that was sampled since a Unix time, whether it was at work. None if unknown.

        A quiet card goes on sampling the last process that has used it, at 0%.
        """
        return None

    def is_persistent(self, card: Card) -> bool:
        """Whether the driver keeps the card ready while no process uses it."""
        return True

    def distance(self, a: str, b: str) -> int:
        return 2

    def driver_version(self) -> str | None:
        return None

    def driver_cuda(self) -> tuple[int, int] | None:
        """The newest CUDA that the driver runs."""
        return None
