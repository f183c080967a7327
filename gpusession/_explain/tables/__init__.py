"""Finds the rows of NVIDIA's error tables in a log, by name, number or message."""

import functools
import re
from collections.abc import Iterator

from ..causes import Clue
from ..phrases import Seen
from ..text import squeeze
from .libraries import LIBRARIES, Library
from .meanings import FIXES, WEIGHTS
from .rows import Row, rows

__all__ = ["PHRASES", "Reported", "clues", "search"]

Reported = dict[Row, tuple[int, str]]
"""For each error that was found, the rank and the text of its best evidence. A low rank is best."""

_DISTINCTIVE = {
    message: row
    for library in LIBRARIES
    for row in rows(library.table)
    for message in row.distinctive
}
PHRASES = tuple(_DISTINCTIVE)

_BY_NAME, _BY_MESSAGE, _BY_NUMBER = range(3)
_TAIL = 240  # Room for a source file's path between a wrapper and its message.
# TensorFlow prints "UNKNOWN ERROR (303)" when it has no library to ask for the name.
_LINK = (
    rb"(?:[-_:=(\[,.)\]#]|witherror|with|error(?![a-z]{3})|errorcode|code|status|returned"
    rb"|result|err=|reason|unknownerror(?=\(\d)){0,10}"
)
# A fraction is a measurement, as in "CUDA error: 1.2e-7", and "returned 4 devices" is a count.
_NUMBER = rb"(\d{1,4})(?!\d|\.\d|e-\d|devices|gpus|bytes)"
_START = re.compile(_LINK + rb"(?:" + _NUMBER + rb"(?:vs\.0)?" + _LINK + rb")?")
_LATER_NUMBER = re.compile(
    rb"(?:in\w{1,40}:|(?:at|in|encountered).{0,200}?(?:code=|error=|:(?=\d+\([a-z])))" + _NUMBER
)
# An error of the operating system, such as "[Errno 22] Invalid argument", is not the library's.
_FIELD = re.compile(rb"[-:(,\]](?<!errno\d\])(?<!errno\d\d\])\d{0,4}")


def search(window: bytes, wording: bytes, last: bool, reported: Reported) -> None:
    """Add the errors that follow a wrapper in this window."""
    for library in LIBRARIES:
        for word, rest in library.wrappers.items():
            if word.encode() not in wording:
                continue
            for tail in set(_wrapper(word, rest).findall(window)):
                # A shorter tail may be cut in the middle of an error. The next window has it whole.
                if last or len(tail) == _TAIL:
                    for row, evidence in _errors_after_wrapper(library, tail):
                        reported[row] = min(evidence, reported.get(row, evidence))


def clues(seen: Seen, reported: Reported) -> Iterator[Clue]:
    found = {row: evidence for row, (_, evidence) in reported.items()}
    found |= {row: f'"{message}"' for message, row in _DISTINCTIVE.items() if message in seen}
    for row in sorted(found):
        for place, (cause, weight) in enumerate(WEIGHTS[row.meaning].items()):
            fix = FIXES.get(row.meaning, "") if place == 0 else ""
            yield Clue(cause, weight, found[row], fix)


@functools.cache
def _wrapper(word: str, rest: str) -> re.Pattern[bytes]:
    # A name after "==" or "!=" is in a line of source code, unless it is the name of success.
    compared = rf"(?:(?<![=!]={word})|(?=(?:_status_|_)?success))"
    return re.compile(rf"{word}{compared}(?:{rest})(?=(.{{0,{_TAIL}}}))".encode())


def _errors_after_wrapper(library: Library, tail: bytes) -> Iterator[tuple[Row, tuple[int, str]]]:
    """Yield the errors that the text after a wrapper can mean, each with its evidence.

    A name or a message is preferred to a number, whose meaning can depend on a version that the
    log omits.
    """
    start = _START.match(tail)
    assert start is not None
    words, messages = _indexes(library.table, library.prefix, library.title)
    if found := _longest_match(words, tail[start.end() :]):
        yield found
        return
    if messages:
        for field in _FIELD.finditer(tail):
            if found := _longest_match(messages, tail[field.end() :]):
                yield found
                return
    numbered = start if start[1] else _LATER_NUMBER.match(tail)
    if numbered is None:
        return
    number = int(numbered[1])
    for row in rows(library.table):
        numbers = row.numbers[:2] if library.has_older_numbers else row.numbers[:1]
        if number in numbers:
            evidence = f"error {number} from {library.title}"
            if row.names:
                evidence += f", which is {row.names[0]}"
            yield row, (_BY_NUMBER, evidence)


_Found = tuple[Row, tuple[int, str]]
_Index = dict[bytes, list[tuple[bytes, _Found]]]
"""Words and what they stand for, under their first letters, and the longest first."""
_KEY_LENGTH = 4


def _longest_match(index: _Index, text: bytes) -> _Found | None:
    """Return what the longest word at the start of *text* stands for, if there is one."""
    for word, found in index.get(text[:_KEY_LENGTH], ()):
        if text.startswith(word):
            return found
    return None


@functools.cache
def _indexes(table: str, prefix: str, title: str) -> tuple[_Index, _Index]:
    """Return an index of all that may directly follow a wrapper, and one of the messages alone.

    A message may also come later in the line.
    """
    names: dict[bytes, _Found] = {}
    messages: dict[bytes, _Found] = {}
    for row in rows(table):
        for name in row.names:
            short = re.sub(f"^{prefix}", "", name.lower()).encode()
            # Python and Rust bindings write the same names without their underscores.
            for word in (name.lower().encode(), short, short.replace(b"_", b"")):
                names.setdefault(word, (row, (_BY_NAME, f'"{name}"')))
        for message in row.messages:
            messages[squeeze(message)] = row, (_BY_MESSAGE, f'"{message}" from {title}')
    return _build_index(names | messages), _build_index(messages)


def _build_index(words: dict[bytes, _Found]) -> _Index:
    index: _Index = {}
    for word in sorted(words, key=len, reverse=True):
        index.setdefault(word[:_KEY_LENGTH], []).append((word, words[word]))
    return index
