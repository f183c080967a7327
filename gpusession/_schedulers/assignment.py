"""A scheduler's decision, in terms of a request."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .._core.model import Card


class Assignment(NamedTuple):
    #: The scheduler's own settings that an error should point to.
    advice: str
    #: Exactly these GPUs, if it has named some.
    cards: Sequence[Card] = ()
    #: What no `mem` means, if that is not the whole GPU.
    share: float | None = None
    #: The largest share that may be asked for.
    most: float = 1.0
