"""Messages that mean the same, and the causes that they point to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    weights: dict[str, int]
    phrases: tuple[str, ...]
    fix: str = ""  # Replaces the usual fix of the rule's first cause.
