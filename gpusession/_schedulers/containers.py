"""The device list that Kubernetes and Docker give a container."""

from __future__ import annotations

import os
from collections.abc import Sequence

from .._core import visibility
from .._core.model import Card

SETTING = "NVIDIA_VISIBLE_DEVICES"


def host_indices() -> list[str]:
    """The numbers that the container's GPUs have outside it, if it was given them by number."""
    entries = [entry.strip() for entry in os.environ.get(SETTING, "").split(",")]
    return sorted(entries, key=int) if all(entry.isdecimal() for entry in entries) else []


def allowed(cards: Sequence[Card]) -> Sequence[Card]:
    """Normally the list is all that a container sees. A privileged one sees every GPU."""
    value, indices = os.environ.get(SETTING, ""), host_indices()
    if value.startswith(("GPU-", "MIG-")):
        return visibility.visible(value, cards) or cards
    if 0 < len(indices) < len({card.index for card in cards}):
        return [card for card in cards if str(card.index) in indices] or cards
    return cards
