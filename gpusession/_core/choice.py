"""The one way in which commands choose jobs: by ids, ranges, labels and batches, which add up."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..errors import InvalidRequestError


@dataclass(frozen=True)
class Choice:
    #: Each of these must exist, unlike the ids in a range.
    ids: Sequence[int] = ()
    #: Both ends are included.
    ranges: Sequence[tuple[int, int]] = ()
    labels: Sequence[str] = ()
    #: The id of one job of each batch.
    batches: Sequence[int] = ()

    def __bool__(self) -> bool:
        return bool(self.ids or self.ranges or self.labels or self.batches)

    def __str__(self) -> str:
        words = [*map(str, self.ids), *(f"{first}-{last}" for first, last in self.ranges)]
        words += [f"--label {shlex.quote(label)}" for label in self.labels]
        words += [f"--batch {id}" for id in self.batches]
        return " ".join(words)

    @property
    def is_one_id(self) -> bool:
        return len(self.ids) == 1 and not (self.ranges or self.labels or self.batches)


def parse_choice(
    words: Iterable[str], labels: Sequence[str] = (), batches: Sequence[int] = ()
) -> Choice:
    """Reads words such as ``3``, ``3-7`` and ``3,5``."""
    ids, ranges = [], []
    for word in (part for given in words for part in given.split(",")):
        if ends := re.fullmatch(r"\s*(\d{1,30})-(\d{1,30})\s*", word):
            first, last = int(ends[1]), int(ends[2])
            if first > last:
                raise InvalidRequestError(
                    f"The range {word} runs backwards.", fix=f"Did you mean {last}-{first}?"
                )
            ranges.append((first, last))
        else:
            ids.append(_parse_id(word))
    return Choice(ids, ranges, labels, batches)


def _parse_id(word: str) -> int:
    try:
        return int(word)
    except ValueError:
        raise InvalidRequestError(
            f"{word!r} is not the id of a job.",
            fix="Give ids such as 3, or ranges such as 3-7. A label needs --label before it.",
        ) from None


def show_ids(ids: Iterable[int], most: int | None = 10) -> str:
    """Writes ids as they can be typed, such as ``3-7 9``. It stops after *most* words."""
    runs: list[list[int]] = []
    for id in sorted(ids):
        if runs and runs[-1][1] == id - 1:
            runs[-1][1] = id
        else:
            runs.append([id, id])
    words = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    if most is not None and len(words) > most:
        words[most:] = ["..."]
    return " ".join(words)


def name_jobs(ids: Sequence[int]) -> str:
    """Returns ``job 3`` or ``jobs 3-7 9``."""
    return f"{'job' if len(ids) == 1 else 'jobs'} {show_ids(ids)}"


def count_jobs(count: int) -> str:
    return "1 job" if count == 1 else f"{count} jobs"
