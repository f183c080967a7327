"""Turn a log, however it was saved, into bounded windows of squeezed text.

Squeezed text is lower-case ASCII with no white space, so a message reads the same whether it was
wrapped, indented or joined to the next. Every message that we know is ASCII, so nothing needs
decoding: without its NUL bytes, UTF-16 of either order is ASCII too, even in a file where
PowerShell appended it to UTF-8.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from . import records

BLOCK = 1 << 20
_OVERLAP = 1 << 14  # Holds the longest message, even with a prefix on each of its wrapped lines.
_LONGEST_CHAIN = 1000

_FOLD = bytes(range(256)).lower().replace(b"\r", b"\n")
_NOT_TEXT = bytes([*range(9), *range(14, 27), *range(28, 32), *range(127, 256)])
# Quotes differ between versions and get escaped; "|" frames a table, ">" quotes a reply, and "%" is
# what remains of a box-drawing character in UTF-16.
_FILLER = b" \t\n\v\f\"'`\\|%*>" + records.BACKSLASH
_SQUEEZED_OUT = _NOT_TEXT + _FILLER + b"\r"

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


def squeeze(raw: bytes) -> bytes:
    return raw.translate(_FOLD, _SQUEEZED_OUT)


def windows(pieces: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Yield overlapping windows of squeezed text, each with whether it is the last."""
    held = bytearray(b"\n")
    for piece in records.without_source(_folded(pieces)):
        held += piece
        if len(held) >= BLOCK:
            yield _clean(bytes(held)), False
            held[:-_OVERLAP] = records.continuation(held, len(held) - _OVERLAP)
    yield _clean(bytes(held)), True


def _folded(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Gather small pieces, so that the first block shows what kind of file this is."""
    block = bytearray()
    for piece in pieces:
        block += piece.translate(_FOLD, _NOT_TEXT)
        if len(block) >= BLOCK // 4:
            yield bytes(block)
            block.clear()
    yield bytes(block)


def _clean(text: bytes) -> bytes:
    text = records.unpack(text)
    for spelling in _SPELLED_ESCAPES:
        if spelling[:1] in text:  # Far quicker than the search for the whole of it.
            text = text.replace(spelling, b"\x1b[")
    text = _PREFIX.sub(b"", _COLOUR.sub(b"", text)).translate(None, _FILLER)
    # Wrapping may have split a colour code, and joining leaves ranks in the middle of a line.
    return _RANK.sub(b"", _COLOUR.sub(b"", text))


def blocks(log: str | bytes | bytearray) -> Iterator[bytes]:
    for start in range(0, len(log), BLOCK):
        piece = log[start : start + BLOCK]
        yield piece.encode("ascii", "ignore") if isinstance(piece, str) else bytes(piece)


def of_exception(error: BaseException) -> Iterator[bytes]:
    """Yield the type, message and notes of an exception, and of those that led to it."""
    chain = [error]
    for link in chain:
        yield from blocks(f"\n{type(link).__name__}: ")
        # Each of these can run the user's code, and we are called while another error is handled.
        with suppress(Exception):
            yield from blocks(str(link))
        with suppress(Exception):
            for note in getattr(link, "__notes__", ()):
                yield from blocks(f"\n{note}")
        for name in ("__cause__", "__context__", "exceptions"):
            with suppress(Exception):
                value = getattr(link, name, None)
                for other in value if isinstance(value, tuple) else (value,):
                    wanted = isinstance(other, BaseException) and len(chain) < _LONGEST_CHAIN
                    if wanted and not any(other is known for known in chain):
                        chain.append(other)
