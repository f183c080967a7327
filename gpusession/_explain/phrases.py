"""Finds phrases in squeezed text.

A phrase is a message as its library prints it. " ... " skips a line or two, " .. " skips a few
words, " ~ " skips a few words of the same clause, and a name in braces captures a value. Evidence
is the phrase with its values filled in, so it is the same however the log was saved, and nothing
else from the log reaches the terminal.
"""

import functools
import re
from collections.abc import Sequence

from .text import squeeze

Seen = dict[str, list[tuple[str, ...]]]
"""For each phrase that was found, the first few different sets of values that it captured."""

SIZE = r"\d{1,20}(?:\.\d{1,6})?(?:bytes|[kmgtpe]ib|[kmgtpe]b?|b)"

# Every repeat is bounded and every phrase starts with plain text, which keeps the time linear.
_FIELDS = {
    " ... ": r".{0,240}?",
    " .. ": r".{0,48}?",
    " ~ ": r"[a-z_,]{0,40}?",
    "{n}": r"(\d{1,20})",
    "{size}": f"({SIZE})",
    "{version}": r"(\d{1,5}(?:\.\d{1,3}){0,2})",
    "{capability}": r"(\d{1,2}\.\d)",
    "{sm}": r"(1[0-2]\d|[2-9]\d)",
    "{major}": r"(1[0-9]|[7-9])",
    "{lib}": r"((?:cudart|cublaslt|cublas|cudnn(?:_[a-z]{3,12}){0,3}|cufft|curand|cusolver"
    r"|cusparselt|cusparse|nccl|nvrtc-builtins|nvrtc|nvjitlink|nvtoolsext|nvvm|nvshmem_host"
    r"|cufile|c10_cuda|torch_cuda|gpuarray|nvinfer|cupti|cutensor|nvjpeg|npp[a-z]{1,4}))",
    "{header}": r"((?:cu(?:da|blas|dnn|fft|rand|solver|sparse)|nccl|nvrtc|vector_types|thrust/|cub/"
    r"|crt/)[\w/]{0,24}\.(?:h|cuh))",
    "{so}": r"((?:\.\d{1,4}){0,3})",
    "{next}": r"(?=(.{0,12}))",
    "{rest}": r"(?=(.{0,1500}))",
}
_FIELD = re.compile("(" + "|".join(map(re.escape, _FIELDS)) + ")")
_NOT_LETTERS = bytes(byte for byte in range(256) if not bytes([byte]).islower())
_DIGITS_TO_SPACES = bytes.maketrans(b"0123456789", b" " * 10)
_MAX_READINGS = 16
_MARGIN = 32
_SHORT_WINDOW = 1 << 13  # Below this size, a search for each phrase costs less than an index.
_LONGEST_HARMLESS = 600
_NO_QUAD = 0  # The key in `_index` of the phrases that have too few letters for a quad.


class Scanner:
    """Finds *phrases* in one window of a log after another, and records them in *seen*.

    A phrase does not count inside one of the *harmless* messages.
    """

    def __init__(self, phrases: tuple[str, ...], harmless: tuple[str, ...], seen: Seen) -> None:
        self._phrases = phrases
        self._harmless = harmless
        self._seen = seen
        self._met_harmless = False

    def scan(self, window: bytes, wording: bytes, last: bool) -> bytes:
        """Record the phrases in a window, and return the window without its harmless messages."""
        present = None
        if len(wording) >= _SHORT_WINDOW:
            present = _quads(wording.translate(None, _NOT_LETTERS))
        start = 0
        if self._met_harmless and len(window) >= _SHORT_WINDOW:
            # The window may start in the middle of a harmless message that the last one had whole.
            start = _LONGEST_HARMLESS
        self._met_harmless = False
        for phrase in _candidates(self._harmless, wording, present):
            window, count = _pattern(phrase).subn(b";", window)
            if count:
                self._met_harmless = True
        window = window[start:]
        for phrase in _candidates(self._phrases, wording, present):
            _collect(phrase, window, last, self._seen)
        return window


def quote(phrase: str, values: Sequence[str] = ()) -> str:
    """Return a phrase as evidence, with the values that it captured filled in."""
    remaining = iter(values)
    return _FIELD.sub(lambda field: next(remaining) if "{" in field[0] else " ... ", phrase)


def wording_of(window: bytes) -> bytes:
    """Return each different stretch of text between the window's numbers, once.

    Most lines of a long log differ only in their numbers, so this is a far shorter text in which
    to see whether the window holds a word.
    """
    return b"0".join(set(window.translate(_DIGITS_TO_SPACES).split()))


def _candidates(phrases: tuple[str, ...], wording: bytes, present: set[int] | None) -> list[str]:
    """Return the phrases that may be in the window, since compiling all of them would be slow."""
    likely: Sequence[str] = phrases
    if present is not None:
        index = _index(phrases)
        places = {place for quad in index.keys() & present for place in index[quad]}
        likely = [
            phrases[place]
            for place in sorted(places.union(index.get(_NO_QUAD, ())))
            if all(any(map(present.issuperset, ways)) for ways in _required_quads(phrases[place]))
        ]
    return [phrase for phrase in likely if all(map(wording.__contains__, _plain_parts(phrase)))]


@functools.cache
def _index(phrases: tuple[str, ...]) -> dict[int, list[int]]:
    """Map quads to the places of the phrases that may contain them.

    A phrase is listed under four quads, one for each alignment. A window that holds the phrase has
    one of them.
    """
    index: dict[int, list[int]] = {}
    for place, phrase in enumerate(phrases):
        letters = max(
            (part.translate(None, _NOT_LETTERS) for part in _plain_parts(phrase)), key=len
        )
        if len(letters) >= 7:
            tail = letters[-7:]
            quads = _quads(b"".join(tail[shift : shift + 4] for shift in range(4)))
        else:
            quads = {_NO_QUAD}
        for quad in quads:
            index.setdefault(quad, []).append(place)
    return index


def _collect(phrase: str, window: bytes, last: bool, seen: Seen) -> None:
    """Add to *seen* each new set of values with which a phrase occurs in the window."""
    pattern = _pattern(phrase)
    enough = _MAX_READINGS if pattern.groups else 1
    if len(seen.get(phrase, ())) >= enough:
        return
    for match in pattern.finditer(window):
        if not last and match.end(pattern.groups) > len(window) - _MARGIN:
            return  # A value may be cut short here; the next window has it whole.
        values = tuple(group.decode() for group in match.groups())
        found = seen.setdefault(phrase, [])
        if values not in found:
            found.append(values)
            if len(found) == enough:
                return


@functools.cache
def _pattern(phrase: str) -> re.Pattern[bytes]:
    parts = (
        _FIELDS[part].encode() if part in _FIELDS else re.escape(squeeze(part))
        for part in _FIELD.split(phrase)
    )
    return re.compile(b"".join(parts))


@functools.cache
def _plain_parts(phrase: str) -> list[bytes]:
    """Return the stretches of plain text between a phrase's fields and numbers."""
    return squeeze(_FIELD.sub("0", phrase)).translate(_DIGITS_TO_SPACES).split()


@functools.cache
def _required_quads(phrase: str) -> list[list[set[int]]]:
    """Return, for each plain part of a phrase, its quads at each of the four alignments.

    A window that holds the part has all the quads of one alignment. One pass over the window thus
    rules out nearly every phrase, where a search for each would take hundreds.
    """
    parts = (part.translate(None, _NOT_LETTERS) for part in _plain_parts(phrase))
    return [[_quads(part[shift:]) for shift in range(4)] for part in parts]


def _quads(letters: bytes) -> set[int]:
    """Cut *letters* into groups of four, and return each such quad as one integer."""
    return set(memoryview(letters)[: len(letters) // 4 * 4].cast("I"))
