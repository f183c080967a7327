"""``CUDA_VISIBLE_DEVICES``, read as the driver reads it and written so that it cannot mislead."""

import re
from collections.abc import Sequence

from ..errors import InvalidRequestError
from .model import Card

_INDEX = r"(?a)\s*([+-]?\d{1,18})"
_PREFIXES = "GPU-", "MIG-"


def names_no_gpu(value: str) -> bool:
    """Whether this is one of the usual ways to say "no GPU" on purpose."""
    return value.strip().lower() in ("", "-1", "none", "void", "nodevfiles")


def uses_indices(value: str) -> bool:
    return re.match(_INDEX, value) is not None


def cuda_order(cards: Sequence[Card], setting: str | None) -> list[Card] | None:
    """Sort the cards as CUDA does under ``CUDA_DEVICE_ORDER``. Return None if only CUDA can say."""
    if any(card.fault or card.parent for card in cards):
        return None
    # The default is fastest first, by a measure that the driver does not publish.
    if setting != "PCI_BUS_ID" and len({(card.name, card.memory) for card in cards}) > 1:
        return None
    if all(card.bus for card in cards):
        return sorted(cards, key=lambda card: card.bus or "")
    return list(cards)


def visible(value: str, cards: Sequence[Card]) -> list[Card]:
    """List the cards that *value* leaves visible. For indices, *cards* must be in CUDA's order.

    The list ends at the first entry that names nothing, and a repeat voids all of it.
    """
    by_index = uses_indices(value)
    found: list[Card] = []
    for entry in value.split(","):
        if by_index:
            number = re.match(_INDEX, entry)  # The driver ignores whatever follows the digits.
            index = int(number[1]) if number else -1
            named = [cards[index]] if 0 <= index < len(cards) else []
        else:
            named = _by_uuid(entry, cards) if entry.startswith(_PREFIXES) else []
        if not named:
            break
        if any(card in found for card in named):
            return []
        found += named
    return found


def requested(devices: Sequence[int | str], cards: Sequence[Card]) -> list[Card]:
    """List the cards that the ``devices`` argument names. A GPU in MIG mode means its slices."""
    found: list[Card] = []
    for device in devices:
        if isinstance(device, int):
            named = [card for card in cards if card.index == device]
        else:
            named = _by_uuid(device, cards)
        if not named:
            known = ", ".join(f"{card.index} ({card.uuid[:12]})" for card in cards)
            raise InvalidRequestError(
                f"devices: {device!r} does not name one GPU of this machine.",
                fix=f"It has {known}.",
            )
        found += [card for card in named if card not in found]
    return found


def pin(chosen: Sequence[Card], cards: Sequence[Card], *, by_uuid: bool = False) -> dict[str, str]:
    """Return the environment variables that leave exactly *chosen* visible.

    Some libraries call ``int()`` on the entries, so indices are used wherever they are certain.
    """
    order = cuda_order(cards, "PCI_BUS_ID")
    has_prefixes = all(card.uuid.startswith(_PREFIXES) for card in chosen)  # A Jetson's has none.
    is_certain = len(cards) == 1 or all(card.bus for card in cards)
    if order is None or not is_certain or (by_uuid and has_prefixes):
        uuids = (card.uuid if has_prefixes else f"GPU-{card.uuid}" for card in chosen)
        return {"CUDA_VISIBLE_DEVICES": ",".join(uuids)}
    return {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": ",".join(str(order.index(card)) for card in chosen),
    }


def _by_uuid(prefix: str, cards: Sequence[Card]) -> list[Card]:
    # The driver skips dashes, and stops reading once it has a GPU's 32 digits.
    prefix = prefix.lower().replace("-", "")
    prefix = prefix[:35] if prefix.startswith("gpu") else prefix.rstrip()
    if len(prefix) <= len("gpu"):
        return []
    matches: dict[str, list[Card]] = {}
    for card in cards:
        for uuid in (card.uuid, card.parent or ""):
            written = uuid.lower().replace("-", "")
            if written.startswith(prefix) or (uuid and f"gpu{written}".startswith(prefix)):
                matches.setdefault(uuid, []).append(card)
    return next(iter(matches.values())) if len(matches) == 1 else []
