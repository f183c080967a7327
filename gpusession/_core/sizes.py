"""Amounts of GPU memory: how they are written, and how a budget becomes a cap."""

import math
import numbers
import re
from typing import NamedTuple

from ..errors import InvalidRequestError

MiB = 2**20
GiB = 2**30

#: Below this a context and its libraries leave a framework next to nothing.
LEAST_BUDGET = 896 * MiB

_UNITS = {
    "b": 1,
    **{f"{letter}b": 1000**power for power, letter in enumerate("kmgt", 1)},
    **{letter + end: 1024**power for power, letter in enumerate("kmgt", 1) for end in ("", "i")},
    **{f"{letter}ib": 1024**power for power, letter in enumerate("kmgt", 1)},
}
_WRITTEN = r"(?a)([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(%|[a-z]*)"
_FORMS = "Give a share such as 0.3 or '30%', a size such as '8GiB', or None for a whole GPU."


class Size(NamedTuple):
    """A share of a card, a number of bytes, or with neither the whole card."""

    share: float | None = None
    nbytes: int | None = None

    @property
    def whole(self) -> bool:
        return self.share is None and self.nbytes is None

    def __str__(self) -> str:
        if self.share is not None:
            return f"{self.share * 100:.4g}% of a GPU"
        return "a whole GPU" if self.nbytes is None else show(self.nbytes)


WHOLE = Size()


def allowance(budget: int) -> int:
    """Return the part of a budget that is kept back for what no framework's cap counts.

    That is the context and the kernels that cuBLAS, cuDNN and the like load. Larger jobs load more
    of them.
    """
    return 768 * MiB + min(256 * MiB, budget // 16)


def budget_for(cap: int) -> int:
    """Return the least budget, in whole MiB, that leaves a framework *cap* bytes."""
    exact = min(cap + GiB, (cap + 768 * MiB) * 16 // 15)
    return -(-exact // MiB) * MiB


def show(nbytes: int) -> str:
    return f"{nbytes / GiB:.1f} GiB" if nbytes >= GiB else f"{nbytes / MiB:.0f} MiB"


def parse_bytes(text: str) -> int | None:
    """Return the bytes that text such as ``8GiB`` stands for, or None if it is no size."""
    match = re.fullmatch(_WRITTEN, text.strip().lower())
    if not match or match[2] not in _UNITS:
        return None
    amount = float(match[1]) * _UNITS[match[2]]
    return int(amount) if math.isfinite(amount) else None


def is_auto(mem: object) -> bool:
    """Returns whether this is ``"auto"``, or a size to start from such as ``"8G+"``."""
    return isinstance(mem, str) and (mem.strip().lower() == "auto" or mem.strip().endswith("+"))


def parse_floor(mem: object) -> Size | None:
    """Returns the size before the plus of ``"8G+"``, and None for any other *mem*."""
    if not (isinstance(mem, str) and mem.strip().endswith("+")):
        return None
    return _from_text(mem, mem.strip().removesuffix("+"))


def parse_mem(mem: object) -> Size:
    """Read the ``mem`` argument, refusing whatever could be meant in two ways."""
    if mem is None:
        return WHOLE
    if is_auto(mem):
        raise _refusal(mem, "can size only a new session.", _FORMS)
    if isinstance(mem, str):
        return _from_text(mem, mem)
    if isinstance(mem, bool):
        raise _refusal(mem, "is not an amount of memory.", _FORMS)
    if isinstance(mem, numbers.Integral):
        return _from_int(mem, int(mem))
    if isinstance(mem, numbers.Real):
        return _from_float(mem, float(mem))
    raise _refusal(mem, f"has the type {type(mem).__name__}.", _FORMS)


def _from_text(mem: str, amount: str) -> Size:
    text = " ".join(amount.lower().split())
    match = re.fullmatch(_WRITTEN, text)
    if not match:
        hint = "Write the number with a decimal point and no separators. " if "," in text else ""
        raise _refusal(mem, "is not an amount of memory.", hint + _FORMS)
    number, unit = match.groups()
    if unit == "%":
        if not 0 < float(number) <= 100:
            raise _refusal(mem, "is not a share.", "Give more than '0%' and at most '100%'.")
        return Size(share=float(number) / 100)
    if not unit:
        whole = number.lstrip("+-").isdigit() and len(number) < 30
        return _from_int(mem, int(number)) if whole else _from_float(mem, float(number))
    nbytes = parse_bytes(text)
    if nbytes is None:
        raise _refusal(mem, "has no known unit or size.", "Write it as '8GiB', '8GB' or '2048MiB'.")
    return _from_bytes(mem, nbytes)


def _from_int(mem: object, number: int) -> Size:
    if 0 < number < MiB:
        raise _refusal(mem, "has no unit.", _likely_meaning(number))
    return _from_bytes(mem, number)


def _from_float(mem: object, number: float) -> Size:
    if not 0 < number < math.inf:
        raise _refusal(mem, "is not a positive, finite amount.", _FORMS)
    if number > 1:
        raise _refusal(mem, "is more than a whole GPU, if it is a share.", _likely_meaning(number))
    return Size(share=number)


def _from_bytes(mem: object, nbytes: int) -> Size:
    if nbytes <= 0:
        raise _refusal(mem, "is not a positive amount.", _FORMS)
    if nbytes < LEAST_BUDGET:
        raise _refusal(
            mem,
            f"is {show(nbytes)}, which the CUDA context alone would fill.",
            f"The budget includes the context: ask for at least '{LEAST_BUDGET // MiB}MiB'.",
        )
    if nbytes >= 2**60:
        raise _refusal(mem, "is more memory than any GPU has.", _FORMS)
    return Size(nbytes=nbytes)


def _likely_meaning(number: float) -> str:
    if number == 1:
        return "Did you mean '1GiB', or 1.0 for all of a card's memory?"
    if number <= 100:
        return f"Did you mean '{number:g}GiB' or '{number:g}%'?"
    if number < MiB:
        return f"Did you mean '{number:g}{'GiB' if number < 512 else 'MiB'}'?"
    return f"For bytes give an int: {int(number)}."


def _refusal(mem: object, problem: str, fix: str) -> InvalidRequestError:
    return InvalidRequestError(f"mem={mem!r} {problem}", fix=fix)
