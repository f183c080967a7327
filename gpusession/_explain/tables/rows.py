"""Reads the error table of one library.

Each line is one error, as ``numbers | meaning | names | messages``. The meaning is a key in
`meanings`. Messages are separated by " / ". One in square brackets could come from any program,
so it counts only after a wrapper that names the library.
"""

import functools
import pkgutil
from typing import NamedTuple


class Row(NamedTuple):
    numbers: tuple[int, ...]
    meaning: str
    names: tuple[str, ...]
    messages: tuple[str, ...]
    #: Those of its messages that need no wrapper.
    distinctive: tuple[str, ...]


@functools.cache
def rows(table: str) -> list[Row]:
    # The package may be in a zip file, as when Spark ships it to its workers.
    data = pkgutil.get_data(__name__, f"{table}.txt")
    assert data is not None
    lines = data.decode("ascii").splitlines()
    return [_parse_row(*line.split("|")) for line in lines if not line.startswith("#")]


def _parse_row(numbers: str, meaning: str, names: str, text: str = "") -> Row:
    messages = text.strip().split(" / ") if text else []
    return Row(
        tuple(map(int, numbers.split())),
        meaning.strip(),
        tuple(names.split()),
        tuple(message.strip("[]") for message in messages),
        tuple(message for message in messages if not message.startswith("[")),
    )
