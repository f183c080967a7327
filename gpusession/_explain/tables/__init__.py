"""The error tables of NVIDIA's libraries, and how to find their rows by name, number or message."""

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
"""For each error that was found, its best evidence, after a rank in which the lowest is best."""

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
                    for row, evidence in _read(library, tail):
                        reported[row] = min(evidence, reported.get(row, evidence))


def clues(seen: Seen, reported: Reported) -> Iterator[Clue]:
    found = {row: evidence for row, (_, evidence) in reported.items()}
    found |= {row: f'"{message}"' for message, row in _DISTINCTIVE.items() if message in seen}
    for row in sorted(found):
        for place, (cause, weight) in enumerate(WEIGHTS[row.meaning].items()):
            yield Clue(cause, weight, found[row], "" if place else FIXES.get(row.meaning, ""))


@functools.cache
def _wrapper(word: str, rest: str) -> re.Pattern[bytes]:
    # A name after "==" or "!=" is in a line of source code, unless it is the name of success.
    compared = rf"(?:(?<![=!]={word})|(?=(?:_status_|_)?success))"
    return re.compile(rf"{word}{compared}(?:{rest})(?=(.{{0,{_TAIL}}}))".encode())


def _read(library: Library, tail: bytes) -> Iterator[tuple[Row, tuple[int, str]]]:
    """Prefer words to a number, whose meaning can depend on a version that the log omits."""
    start = _START.match(tail)
    assert start is not None
    words, messages = _words(library.table, library.prefix, library.title)
    found = _longest(words, tail[start.end() :])
    if not found and messages:
        fields = (tail[field.end() :] for field in _FIELD.finditer(tail))
        found = next(filter(None, (_longest(messages, field) for field in fields)), None)
    if found:
        yield found
    elif numbered := start if start[1] else _LATER_NUMBER.match(tail):
        number = int(numbered[1])
        for row in rows(library.table):
            if number in row.numbers[: 2 if library.has_older_numbers else 1]:
                which = "".join(f", which is {name}" for name in row.names[:1])
                yield row, (_BY_NUMBER, f"error {number} from {library.title}{which}")


_Found = tuple[Row, tuple[int, str]]
_Index = dict[bytes, list[tuple[bytes, _Found]]]
"""Words and what they stand for, under their first letters, and the longest first."""
_KEY = 4


def _longest(index: _Index, text: bytes) -> _Found | None:
    for word, found in index.get(text[:_KEY], ()):
        if text.startswith(word):
            return found
    return None


@functools.cache
def _words(table: str, prefix: str, title: str) -> tuple[_Index, _Index]:
    """All that may directly follow a wrapper, and the messages, which may also come later."""
    names: dict[bytes, _Found] = {}
    messages: dict[bytes, _Found] = {}
    for row in rows(table):
        for name in row.names:
            short = re.sub(f"^{prefix}", "", name.lower()).encode()
            # Python and Rust bindings write the same names without their underscores.
            for word in (name.lower().encode(), short, short.replace(b"_", b"")):
                names.setdefault(word, (row, (_BY_NAME, f'"{name}"')))
        for message in row.messages:
            messages[squeeze(message.encode())] = row, (_BY_MESSAGE, f'"{message}" from {title}')
    return _index(names | messages), _index(messages)


def _index(words: dict[bytes, _Found]) -> _Index:
    index: _Index = {}
    for word in sorted(words, key=len, reverse=True):
        index.setdefault(word[:_KEY], []).append((word, words[word]))
    return index
