"""Name the likely causes of a GPU failure, from a log or an exception.

`text` turns any log into windows of plain text, `phrases` finds messages in them, `messages`,
`tables`, `memory` and `versions` say what those mean, and `ranking` weighs the clues.
"""

from collections.abc import Iterable

from ..errors import InvalidRequestError
from . import tables, text
from .causes import Cause
from .messages import HARMLESS
from .phrases import Scanner, wording_of
from .ranking import PHRASES, rank

__all__ = ["Cause", "explain", "explain_stream"]


def explain(text_or_exception: str | bytes | BaseException) -> list[Cause]:
    """Return the likely causes of a failure, likeliest first, or none if nothing is recognised.

    Args:
        text_or_exception: The text of a log (not its path), or an exception. An exception's type,
            message, notes and chain are read, and one that cannot be printed is no error.
    """
    if isinstance(text_or_exception, BaseException):
        return explain_stream(text.of_exception(text_or_exception))
    if isinstance(text_or_exception, str | bytes | bytearray):
        return explain_stream(text.blocks(text_or_exception))
    raise InvalidRequestError(
        f"explain() cannot read a {type(text_or_exception).__name__}.",
        fix="Pass the text of a log, its bytes, or an exception.",
    )


def explain_stream(blocks: Iterable[bytes]) -> list[Cause]:
    """Like `explain`, for a log that arrives in pieces, cut anywhere."""
    scanner = Scanner(PHRASES, HARMLESS)
    reported: tables.Reported = {}
    for window, last in text.windows(blocks):
        wording = wording_of(window)
        tables.search(scanner.scan(window, wording, last), wording, last, reported)
    return rank(scanner.seen, reported)
