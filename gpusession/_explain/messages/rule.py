"""Messages that mean the same, and the causes that they point to."""

import itertools
import re
from collections.abc import Iterable

_CHOICE = re.compile(r"<([^<>|]*\|[^<>]*)>")


class Rule:
    """A group of phrases that mean the same, with a weight for each cause that they point to.

    *fix* replaces the usual fix of the first cause in *weights*.
    """

    def __init__(self, weights: dict[str, int], phrases: Iterable[str], fix: str = "") -> None:
        self.weights = weights
        self.phrases = expand(phrases)
        self.fix = fix


def expand(phrases: Iterable[str]) -> tuple[str, ...]:
    """Spell out each choice of words: "no <GPU|device>" stands for "no GPU" and "no device"."""
    spelled: list[str] = []
    for phrase in phrases:
        parts = _CHOICE.split(phrase)
        choices = [part.split("|") if place % 2 else [part] for place, part in enumerate(parts)]
        spelled += map("".join, itertools.product(*choices))
    return tuple(spelled)
