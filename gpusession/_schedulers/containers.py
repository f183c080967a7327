"""Reads the device list that Kubernetes and Docker give a container."""

import os
from collections.abc import Sequence

from .._core import visibility
from .._core.model import Card
from .base import Scheduler

_DEVICES = "NVIDIA_VISIBLE_DEVICES"


def host_indices() -> list[str]:
    """Return the host's numbers for the container's GPUs, if it was given them by number."""
    entries = [entry.strip() for entry in os.environ.get(_DEVICES, "").split(",")]
    return sorted(entries, key=int) if all(entry.isdecimal() for entry in entries) else []


class Container(Scheduler):
    def is_present(self) -> bool:
        return _DEVICES in os.environ

    def why_hidden(self) -> str:
        return f"hidden by {_DEVICES}={os.environ.get(_DEVICES)!r}"

    def allowed(self, cards: Sequence[Card]) -> Sequence[Card]:
        """Return the cards in the container's list.

        Normally a container sees no others, but a privileged one sees every GPU.
        """
        value = os.environ.get(_DEVICES, "").strip()
        indices = host_indices()
        entries = [entry.strip() for entry in value.split(",")]
        if value == "none":
            return []
        if indices and len(indices) >= len({card.index for card in cards}):
            return cards  # They have been numbered anew.
        if not all(entry.isdecimal() or entry.startswith(("GPU-", "MIG-")) for entry in entries):
            return cards  # It is "all", or a word that leaves the choice to something else.
        uuids = [entry for entry in entries if not entry.isdecimal()]
        named = [card for uuid in uuids for card in visibility.visible(uuid, cards)]
        return [card for card in cards if card in named or str(card.index) in entries]
