"""Which stretch of time a sample is counted for, and how old samples are thinned.

The file holds *periods*, which never overlap. That is why nothing can be counted twice, whether a
second monitor runs or the clock is set back. Time that lies in no period is unknown.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

#: Samples are added up in slots of this many seconds. Every local hour and day starts with a slot.
SLOT = 300
#: How many of the newest periods stay as they are, and how many are no longer than an hour. Going
#: by their number and not by their age bounds the file's size, and a wrong clock thins nothing.
UNTHINNED = 288
HOURLY = UNTHINNED + 40 * 24
#: A sample that is late by up to this share of its interval leaves no gap.
_LATENESS = 0.5


class Period(NamedTuple):
    id: int
    start: float
    end: float
    #: The seconds of it that samples stand for. Only a thinned period can have gaps inside.
    sampled: float


class Span(NamedTuple):
    start: float
    end: float


def uncounted_spans(time: float, every: float, previous: Period | None) -> Iterator[Span]:
    """Yield what is not yet counted of the *every* seconds up to *time*, one span for each slot.

    *previous* is the last period that starts before *time*.
    """
    start = time - every
    if previous and previous.end >= start - every * _LATENESS:
        start = previous.end
    while start < time:
        end = min(time, (math.floor(start / SLOT) + 1) * SLOT)
        yield Span(start, end)
        start = end


def continues(previous: Period, span: Span) -> bool:
    """Return whether the span follows the period without a gap, and in the same slot."""
    return previous.end == span.start and previous.start // SLOT == span.start // SLOT


def hours_to_merge(periods: Sequence[Period]) -> Iterator[list[Period]]:
    """Yield the groups of periods that are each to become one. *periods* are in order of time."""
    return _groups(periods[:-UNTHINNED], _local_hour)


def days_to_merge(periods: Sequence[Period]) -> Iterator[list[Period]]:
    """Like `hours_to_merge`, and for after it."""
    return _groups(periods[:-HOURLY], _local_day)


def _groups(periods: Sequence[Period], key: Callable[[Period], object]) -> Iterator[list[Period]]:
    for _, neighbours in itertools.groupby(periods, key):
        group = list(neighbours)
        if len(group) > 1:
            yield group


def _local_day(period: Period) -> object:
    return datetime.fromtimestamp(period.start).date()


def _local_hour(period: Period) -> object:
    # The hour that comes twice at the end of summer time is told apart by `fold`.
    local = datetime.fromtimestamp(period.start)
    return local.date(), local.hour, local.fold
