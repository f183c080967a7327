"""Find phrases in squeezed text.

A phrase is a message as its library prints it. " ... " skips a little text, and a name in braces
captures a value. Evidence is the phrase with its values filled in, so it is the same however the
log was saved, and nothing else from the log reaches the terminal.
"""

import functools
import re
from collections.abc import Iterable, Sequence

from .text import squeeze

Seen = dict[str, list[tuple[str, ...]]]
"""For each phrase that was found, the first few different sets of values that it captured."""

SIZE = r"\d{1,20}(?:\.\d{1,6})?(?:bytes|[kmgtpe]ib|[kmgtpe]b?|b)"

# Every repeat is bounded and every phrase starts with plain text, which keeps the time linear.
_FIELDS = {
    " ... ": r".{0,240}?",
    "{n}": r"(\d{1,20})",
    "{size}": f"({SIZE})",
    "{version}": r"(\d{1,5}(?:\.\d{1,3}){0,2})",
    "{capability}": r"(\d{1,2}\.\d)",
    "{sm}": r"(1[0-2]\d|[2-9]\d)",
    "{major}": r"(1[0-9]|[7-9])",
    "{lib}": r"((?:cudart|cublaslt|cublas|cudnn(?:_[a-z]{3,12}){0,3}|cufft|curand|cusolver"
    r"|cusparselt|cusparse|nccl|nvrtc-builtins|nvrtc|nvjitlink|nvtoolsext|nvvm|nvshmem_host"
    r"|cufile|c10_cuda|torch_cuda|gpuarray))",
    "{next}": r"(?=(.{0,12}))",
    "{rest}": r"(?=(.{0,1500}))",
}
_FIELD = re.compile("(" + "|".join(map(re.escape, _FIELDS)) + ")")
_NOT_LETTERS = bytes(byte for byte in range(256) if not bytes([byte]).islower())
_KEPT = 16
_MARGIN = 32


def scan(windows: Iterable[tuple[bytes, bool]], phrases: Sequence[str]) -> Seen:
    seen: Seen = {}
    for window, last in windows:
        present = _quads(window.translate(None, _NOT_LETTERS))
        for phrase in phrases:
            if all(any(map(present.issuperset, ways)) for ways in _needs(phrase)):
                _collect(phrase, window, last, seen)
    return seen


def quote(phrase: str, values: Sequence[str] = ()) -> str:
    remaining = iter(values)
    return _FIELD.sub(lambda field: next(remaining) if "{" in field[0] else field[0], phrase)


def _collect(phrase: str, window: bytes, last: bool, seen: Seen) -> None:
    pattern = _pattern(phrase)
    enough = _KEPT if pattern.groups else 1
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
        _FIELDS[part].encode() if part in _FIELDS else re.escape(squeeze(part.encode()))
        for part in _FIELD.split(phrase)
    )
    return re.compile(b"".join(parts))


@functools.cache
def _needs(phrase: str) -> list[list[set[int]]]:
    """For each plain part of a phrase, its groups of four letters at each of the four alignments.

    A window that holds the part has all the groups of one alignment. One pass over the window
    thus rules out nearly every phrase, where a search for each would take hundreds.
    """
    parts = (
        squeeze(part.encode()).translate(None, _NOT_LETTERS) for part in _FIELD.split(phrase)[::2]
    )
    return [[_quads(part[shift:]) for shift in range(4)] for part in parts]


def _quads(letters: bytes) -> set[int]:
    return set(memoryview(letters)[: len(letters) // 4 * 4].cast("I"))
