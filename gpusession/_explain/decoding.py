"""Turns the bytes of a log, or an exception, into blocks of text."""

import codecs
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import AnyStr

BLOCK = 1 << 20
_LONGEST_CHAIN = 1000
#: In UTF-16, every other byte of English text is NUL, and of a drawn box is "%".
_NOT_UTF_16 = re.compile(rb"[ -$&-~]{20}")
_MIXED = "it starts as UTF-16, and text that was added to it in another encoding is skipped"


def blocks(log: AnyStr) -> Iterator[AnyStr]:
    for start in range(0, len(log), BLOCK):
        yield log[start : start + BLOCK]


def decode(pieces: Iterable[bytes], on_skipped: Callable[[str], None]) -> Iterator[str]:
    """Decode a log as UTF-16 if it starts with that byte order mark, and otherwise as UTF-8.

    *on_skipped* is called with the reason if a part of the log cannot be read.
    """
    gathered = _gather(pieces)
    first = next(gathered)
    whole = itertools.chain([first], gathered)
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return codecs.iterdecode(_report_mixture(whole, on_skipped), "utf-16", errors="replace")
    return codecs.iterdecode(whole, "utf-8-sig", errors="replace")


def describe_exception(error: BaseException) -> Iterator[str]:
    """Yield the type, message and notes of an exception, and of those that led to it."""
    chain = [error]
    for link in chain:
        yield f"\n{type(link).__name__}: "
        # Each of these can run the user's code, and we are called while another error is handled.
        with suppress(Exception):
            yield from blocks(str(link))
        with suppress(Exception):
            for note in getattr(link, "__notes__", ()):
                yield from blocks(f"\n{note}")
        for other in _linked_exceptions(link):
            if len(chain) < _LONGEST_CHAIN and not any(other is known for known in chain):
                chain.append(other)


def _linked_exceptions(error: BaseException) -> list[BaseException]:
    """Return the cause and the context of an exception, and its members if it is a group."""
    linked: list[object] = []
    for name in ("__cause__", "__context__", "exceptions"):
        with suppress(Exception):
            value = getattr(error, name, None)
            if isinstance(value, tuple):
                linked.extend(value)
            else:
                linked.append(value)
    return [other for other in linked if isinstance(other, BaseException)]


def _gather(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join small pieces, so that the first block shows what kind of file this is."""
    block = bytearray()
    for piece in pieces:
        block += piece
        if len(block) >= BLOCK // 4:
            yield bytes(block)
            block.clear()
    yield bytes(block)


def _report_mixture(utf_16: Iterator[bytes], on_skipped: Callable[[str], None]) -> Iterator[bytes]:
    """Pass the blocks on, and report the first that holds text in another encoding.

    The codec raises no error for such text. It decodes it as Chinese characters.
    """
    for block in utf_16:
        yield block
        if _NOT_UTF_16.search(block):
            on_skipped(_MIXED)
            break
    yield from utf_16
