"""Names the likely causes of a GPU failure, from a log or an exception.

`files`, `decoding`, `records` and `text` turn any log into windows of plain text. `phrases` finds
messages in them. `messages`, `tables`, `memory` and `versions` say what those mean, and `ranking`
weighs the clues.
"""

from collections.abc import Iterable

from .._caps import console
from ..errors import InvalidRequestError
from . import decoding, tables, text
from .causes import Cause
from .messages import HARMLESS
from .phrases import Scanner, Seen, wording_of
from .ranking import PHRASES, rank

__all__ = ["Cause", "explain", "explain_stream", "explain_texts"]


def explain(text_or_exception: str | bytes | BaseException) -> list[Cause]:
    """Return the likely causes of a failure, likeliest first, or none if nothing is recognised.

    Args:
        text_or_exception: The text of a log (not its path), or an exception. An exception's type,
            message, notes and chain are read, and one that cannot be printed is no error.
    """
    if isinstance(text_or_exception, BaseException):
        return explain_texts([decoding.describe_exception(text_or_exception)])
    if isinstance(text_or_exception, str):
        return explain_texts([decoding.blocks(text_or_exception)])
    if isinstance(text_or_exception, bytes | bytearray):
        return explain_stream(decoding.blocks(bytes(text_or_exception)))
    raise InvalidRequestError(
        f"explain() cannot read a {type(text_or_exception).__name__}.",
        fix="Pass the text of a log, its bytes, or an exception.",
    )


def explain_stream(blocks: Iterable[bytes]) -> list[Cause]:
    """Do as `explain` for a log that arrives in pieces, which may be cut anywhere."""
    return explain_texts([decoding.decode(blocks, _warn_of_skipped_text)])


def explain_texts(logs: Iterable[Iterable[str]]) -> list[Cause]:
    """Do as `explain` for several logs of one run, each of which arrives in blocks of text."""
    seen: Seen = {}
    reported: tables.Reported = {}
    for log in logs:
        scanner = Scanner(PHRASES, HARMLESS, seen)
        for window, last in text.windows(log):
            wording = wording_of(window)
            without_harmless = scanner.scan(window, wording, last)
            tables.search(without_harmless, wording, last, reported)
    return rank(seen, reported)


def _warn_of_skipped_text(reason: str) -> None:
    console.warn(f"Cannot read all of this log: {reason}.")
