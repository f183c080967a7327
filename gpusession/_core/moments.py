"""Points in time, as people type them after ``--since`` and ``--until``."""

import re
from contextlib import suppress
from datetime import date, datetime, timedelta

from ..errors import InvalidRequestError
from .durations import parse_duration

_DAYS_AGO = {"today": 0, "yesterday": 1}
_DATE = r"\d{4}-\d\d-\d\d"


def parse_moment(name: str, text: str, now: float, *, end_of_day: bool = False) -> float:
    """Return the Unix time of a date, of a date with a time, or of a length of time before *now*.

    A time is local unless it has an offset. A date alone stands for the start of that day, or with
    *end_of_day* for its end.
    """
    word = text.strip().lower()
    with suppress(InvalidRequestError):
        return max(0, now - parse_duration(name, word))
    try:
        if word in _DAYS_AGO:
            word = str(date.fromtimestamp(now) - timedelta(days=_DAYS_AGO[word]))
        # Python 3.10 reads neither a Z nor an hour of one digit.
        word = re.sub(rf"^({_DATE})[ t](\d:)", r"\1 0\2", word.replace("z", "+00:00"))
        moment = datetime.fromisoformat(word)
        if end_of_day and re.fullmatch(_DATE, word):
            moment += timedelta(days=1)
        return moment.timestamp()
    except (ValueError, OverflowError, OSError):
        raise InvalidRequestError(
            f"{name}={text!r} is not a time.",
            fix="Give how long ago, such as '12h', or a date such as '2026-12-01', "
            "'2026-12-01 18:30' or 'yesterday'.",
        ) from None
