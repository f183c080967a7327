"""Turns the text of a log into bounded windows of squeezed text.

Squeezed text is lower-case ASCII with no white space, so a message reads the same whether it was
wrapped, indented or joined to the next. Every message that we know is printable ASCII, so all other
characters are left out.
"""

import re
from collections.abc import Iterable, Iterator

from . import records
from .decoding import BLOCK

_OVERLAP = 1 << 14  # Holds the longest message, even with a prefix on each of its wrapped lines.

_RETURN_TO_NEWLINE = bytes.maketrans(b"\r", b"\n")
_FOLD = _RETURN_TO_NEWLINE.lower()
#: The control characters, except for white space and the escape that starts a colour code.
_CONTROL = bytes([*range(9), *range(14, 27), *range(28, 32), 127])
# Quotes differ between versions and get escaped; "|" frames a table, ">" quotes a reply, and "%" is
# what remains of a box-drawing character in UTF-16 that has no byte order mark.
_FILLER = b" \t\n\v\f\"'`\\|%*>"
_SQUEEZED_OUT = _CONTROL + _FILLER + b"\r"

_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,40}[a-z]")
_SPELLED_ESCAPES = (b"^[[", b"\\x1b[", b"\\u001b[", b"\\033[", b"#033[")
_TIME = rb"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:z|[+-]\d\d:?\d\d)?"
_PREFIXES = (
    rb"\[[a-z]{0,12}[ :]?\d[\w :.,/+-]{0,40}\](?:<std(?:out|err)>)?:?",  # A rank or a time.
    rb"(?:\d{4}[-/]\d\d[-/]\d\d[t ]|(?:info|warning|error) \d\d-\d\d )?" + _TIME + rb":?",
    rb"[a-z]{3} [ \d]\d " + _TIME + rb" [\w.-]{1,64} [\w.-]{1,64}\[\d{1,8}\]:",  # syslog
    rb"\([\w ]{0,40}pid=\d[^)\n]{0,40}\)",  # Ray and vLLM
    rb"\[[\w.]{1,40}:\d{1,5}\]",  # The source line of a logging call.
    rb"\d{1,3}:(?= )",  # srun --label
    rb"[a-z]{1,20}[-_][\w-]{1,40} {1,20}\|",  # docker compose
)
_PREFIX = re.compile(rb"\n(?:[ \t>]{0,8}(?:" + b"|".join(_PREFIXES) + rb")){1,6}")
_RANK = re.compile(rb"\[(?:rank|default)\d{1,6}\]:?")


def squeeze(phrase: str) -> bytes:
    """Return a phrase as it would appear in a window."""
    return phrase.encode("ascii", "ignore").translate(_FOLD, _SQUEEZED_OUT)


def windows(blocks: Iterable[str]) -> Iterator[tuple[bytes, bool]]:
    """Yield overlapping windows of squeezed text, each with whether it is the last."""
    held = "\n"
    for block in records.notebook_outputs(map(_printable, blocks)):
        held += block
        if len(held) >= BLOCK:
            yield _squeeze_window(_without_cut_line(held)), False
            cut = len(held) - _OVERLAP
            held = records.continuation(held, cut) + held[cut:]
    yield _squeeze_window(held), True


def _printable(text: str) -> str:
    """Return the printable ASCII in *text*, with every kind of line ending as a newline."""
    return text.encode("ascii", "ignore").translate(_RETURN_TO_NEWLINE, _CONTROL).decode("ascii")


def _without_cut_line(text: str) -> str:
    """Drop a short last line. It may be half a record, and the next window has it whole."""
    end = text.rfind("\n", len(text) - _OVERLAP // 4)
    return text[:end] if end >= 0 else text


def _squeeze_window(window: str) -> bytes:
    """Unpack the JSON in a window, remove colours and line prefixes, and squeeze the rest."""
    text = records.unpack(window).encode("ascii", "ignore").translate(_FOLD, _CONTROL)
    for spelling in _SPELLED_ESCAPES:
        if spelling[:1] in text:  # Far quicker than the search for the whole of it.
            text = text.replace(spelling, b"\x1b[")
    text = _COLOUR.sub(b"", text)
    text = _PREFIX.sub(b"", text)
    text = text.translate(None, _FILLER)
    # Wrapping may have split a colour code, and joining leaves ranks in the middle of a line.
    text = _COLOUR.sub(b"", text)
    return _RANK.sub(b"", text)
