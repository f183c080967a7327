"""Reads the MPS memory limit that a platform has set, as Amazon ECS does for a part of a GPU."""

import os
import re
from collections.abc import Mapping, Sequence

from .._caps import console
from .._caps.driver import MPS_LIMIT
from .._core import visibility
from .._core.model import Card, Limit
from .._core.sizes import MiB, Size
from .base import Scheduler

_SUBJECT = f"a process under this {MPS_LIMIT}"
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30}
_ENTRY = r"(?ai)\s*(?:(\d{1,4})|((?:GPU|MIG)-[\w-]+))\s*=\s*(\d{1,12}(?:\.\d+)?)\s*([KMG])i?B?\s*"


class MpsLimit(Scheduler):
    def is_present(self) -> bool:
        return MPS_LIMIT in os.environ

    def limits(self, cards: Sequence[Card], outer: Mapping[str, str]) -> Sequence[Limit]:
        """Parse the variable into a limit for each GPU that it names.

        The driver applies it to each process separately, and numbers only the visible GPUs.
        """
        value = outer.get(MPS_LIMIT, "")
        shown = outer.get("CUDA_VISIBLE_DEVICES")
        order = visibility.cuda_order(cards, outer.get("CUDA_DEVICE_ORDER"))
        numbered = order or cards
        if shown:
            numbered = visibility.visible(shown, numbered)
        found = []
        for entry in filter(str.strip, value.split(",")):
            if not (match := re.fullmatch(_ENTRY, entry)):
                console.warn(
                    f"{entry!r} in {MPS_LIMIT} cannot be read, so the budget may be more than the "
                    "driver allows. Write it as 0=6144M or GPU-UUID=6G."
                )
                continue
            number, uuid, amount, unit = match.groups()
            if uuid:
                named = visibility.visible(uuid, cards)
            elif order or (shown and not visibility.uses_indices(shown)):
                named = [card for n, card in enumerate(numbered) if n == int(number)]
            else:  # Only CUDA knows which GPU has that number, so it holds for each.
                named = list(cards)
            size = Size(nbytes=int(float(amount) * _UNITS[unit.upper()]))
            found += [Limit(card.uuid, size, _SUBJECT, pooled=False) for card in named]
        return found


def by_uuid(limits: Sequence[Limit]) -> dict[str, str]:
    """Return the variable with GPUs named by UUID, so that a pin does not change its meaning."""
    sizes = [(limit.size.nbytes or 0, limit.uuid) for limit in limits if limit.of == _SUBJECT]
    least = {uuid: nbytes for nbytes, uuid in sorted(sizes, reverse=True)}
    value = ",".join(f"{uuid}={nbytes // MiB}M" for uuid, nbytes in least.items())
    return {MPS_LIMIT: value} if value else {}
