"""``submit --grid``: one command for each combination of some values."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..errors import InvalidRequestError

MOST_JOBS = 100_000
#: The characters of all the commands together, before the values are put in.
_MOST_CHARACTERS = 2**27
_NAME = r"[A-Za-z_][\w.-]*"
_PLACEHOLDER = re.compile(rf"\{{({_NAME})\}}")
_FORMS = "Write it as lr=0.1,0.01 or seed=1..5."


class _Range(NamedTuple):
    """Whole numbers that are not written out until the grid is known to be small enough."""

    numbers: range
    #: They are padded with zeros to this width.
    width: int


class Point(NamedTuple):
    argv: list[str]
    label: str | None


def expand(specifications: Sequence[str], argv: Sequence[str], label: str | None) -> list[Point]:
    """Returns the commands in order. The last name's value changes fastest."""
    axes = _parse_axes(specifications)
    used = {name for word in (*argv, label or "") for name in _PLACEHOLDER.findall(word)}
    for name in axes:
        if name not in used:
            raise InvalidRequestError(
                f"--grid {name} is not used.", fix=f"Put {{{name}}} in the command or the label."
            )
    count = math.prod(sum(map(_size, items)) for items in axes.values())
    if count > MOST_JOBS:
        raise InvalidRequestError(
            f"This grid has {count:,} jobs, and the most is {MOST_JOBS:,}.",
            fix="Give fewer values.",
        )
    if count * sum(map(len, argv)) > _MOST_CHARACTERS:
        raise InvalidRequestError(
            f"This command is too long for a grid of {count:,} jobs.", fix="Put it in a script."
        )
    points = []
    for combination in itertools.product(*map(_values, axes.values())):
        values = dict(zip(axes, combination, strict=True))
        points.append(Point([_fill(word, values) for word in argv], label and _fill(label, values)))
    return points


def _parse_axes(specifications: Sequence[str]) -> dict[str, list[str | _Range]]:
    axes = {}
    for specification in specifications:
        name, equals, text = specification.partition("=")
        if not equals or not re.fullmatch(_NAME, name):
            raise InvalidRequestError(f"--grid {specification!r} has no name.", fix=_FORMS)
        if name in axes:
            raise InvalidRequestError(
                f"--grid {name} is given twice.", fix="List all its values in one, with commas."
            )
        items = [item.replace("\\,", ",") for item in re.split(r"(?<!\\),", text)]
        axes[name] = [_parse_item(name, item) for item in items]
    return axes


def _parse_item(name: str, item: str) -> str | _Range:
    if not item:
        raise InvalidRequestError(f"--grid {name} has an empty value.", fix=_FORMS)
    if ends := re.fullmatch(r"(?a)(-?\d{1,18})\.\.(-?\d{1,18})", item):
        first, last = int(ends[1]), int(ends[2])
        step = 1 if first <= last else -1
        is_padded = any(re.match(r"-?0\d", end) for end in ends.groups())
        width = max(map(len, ends.groups())) if is_padded else 0
        return _Range(range(first, last + step, step), width)
    if re.fullmatch(r"-?\d[\d.eE+-]*", item) and ".." in item:
        raise InvalidRequestError(
            f"--grid {name}={item} is not a range.",
            fix="A range joins two whole numbers, as in 1..5. List other values with commas.",
        )
    return item


def _size(item: str | _Range) -> int:
    return 1 if isinstance(item, str) else len(item.numbers)


def _values(items: Sequence[str | _Range]) -> Iterator[str]:
    for item in items:
        if isinstance(item, str):
            yield item
        else:
            yield from (str(number).zfill(item.width) for number in item.numbers)


def _fill(word: str, values: Mapping[str, str]) -> str:
    """It makes one pass, so that braces in a value stay as they are."""
    if "{" not in word:
        return word
    return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), word)
