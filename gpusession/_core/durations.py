"""Lengths of time, as people write and read them."""

import math
import numbers
import re

from ..errors import InvalidRequestError

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+\.?\d*|\.\d+) ?([dhms]) ?"
#: Slurm's form. It needs all three fields, since 1:30 is minutes to some and hours to others.
_CLOCK = r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)"


def parse_duration(name: str, value: object) -> float:
    """Return the seconds in a number, or in text such as ``90s``, ``1h30m`` or ``1:30:00``."""
    seconds = math.nan
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        seconds = float(value)
    elif isinstance(value, str) and len(value) < 100:
        seconds = _from_text(value.strip().lower())
    if not seconds >= 0:
        raise InvalidRequestError(
            f"{name}={value!r} is not a length of time.",
            fix="Give a number of seconds, or text such as '90s', '1h30m', '1:30:00' or '2d'.",
        )
    return seconds


def show_duration(seconds: float | None) -> str:
    if seconds is None:
        return "?"
    for unit, smaller in ("dh", "hm", "ms"):
        whole, rest = divmod(seconds, _UNITS[unit])
        if whole:
            return f"{whole:.0f}{unit}{rest // _UNITS[smaller]:02.0f}{smaller}"
    return f"{seconds // 1:.0f}s"


def show_limit(seconds: float) -> str:
    """Like `show_duration`, but a limit of under a minute keeps its fraction of a second."""
    return f"{seconds:g}s" if seconds < 60 else show_duration(seconds)


def is_clock_form(value: object) -> bool:
    """Return whether a length of time is written like ``1:30:00``."""
    return isinstance(value, str) and re.fullmatch(_CLOCK, value.strip()) is not None


def _from_text(text: str) -> float:
    if clock := re.fullmatch(_CLOCK, text):
        fields = zip(clock.groups("0"), _UNITS.values(), strict=True)
        return sum(float(number) * seconds for number, seconds in fields)
    parts = re.findall(_PART, text)
    if re.fullmatch(f"(?:{_PART}){{1,4}}", text) and len({u for _, u in parts}) == len(parts):
        return sum(float(number) * _UNITS[unit] for number, unit in parts)
    try:
        return float(text)
    except ValueError:
        return math.nan
