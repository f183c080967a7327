"""Take a log out of JSON: the records of a logging service, or a Jupyter notebook.

Nothing here parses a whole document, since a file may be huge or cut short. The text is already
in lower case, and has no control characters but white space and the escape character.
"""

import itertools
import re
from collections.abc import Iterable, Iterator

# A record, perhaps after a time, or one line of an indented document.
_JSON_LINE = re.compile(rb'\n(?:[ \t]{0,64}"|[^\n"{]{0,200}\{ ?")[^\n]*')
_JSON_LINES = re.compile(_JSON_LINE.pattern + b"(?:" + _JSON_LINE.pattern + b")*")
_MESSAGE = re.compile(
    rb'"(?:log|message|msg|text|textpayload|line)": ?"([^"\n]*)"(?=[^\n]{0,2000}\}(?:\n|$))'
)
_NOT_AN_ESCAPE = re.compile(rb"\\[^/bfnrtu]")
_UNICODE = re.compile(rb"\\u([\da-f]{4})")
_NEXT_STRING = re.compile(rb'"(?:,\s{0,65}|\n[ \t]{0,64})"')
BACKSLASH = b"\x01"  # It stands for an escaped backslash, which starts no escape itself.

_NOTEBOOK = re.compile(rb'\s*\{(?s:.*?)"(?:cell_type|nbformat)"\s{0,64}:')
_SOURCE = re.compile(rb'"source"\s{0,64}:\s{0,64}([\["])')
_LONGEST_KEY = 160
_STRING = re.compile(rb'[^"]*')
_BETWEEN_STRINGS = re.compile(rb'[^"\]]*')


def unpack(text: bytes) -> bytes:
    """Return the text with the strings in its lines of JSON as plain lines."""
    other_fields: list[bytes] = []

    def plain(match: re.Match[bytes]) -> bytes:
        lines = _without_escaped_quotes(match[0])
        if _NOT_AN_ESCAPE.search(lines):  # A line is not JSON, and may well hold a Windows path.
            return _JSON_LINE.sub(plain, match[0]) if lines.count(b"\n") > 1 else match[0]
        # Docker makes a record of each line, so a wrapped message is whole only without the rest.
        parts = _MESSAGE.split(lines)
        if len(parts) > 1:
            other_fields.extend(parts[::2])
            return _decode(b"\n" + b"\n".join(parts[1::2]))
        return _decode(_NEXT_STRING.sub(b"\n", lines))

    if b'"' not in text:
        return text
    text = _JSON_LINES.sub(plain, text)
    return _decode(b"".join(other_fields)) + text


def continuation(text: bytearray, cut: int) -> bytes:
    """What must precede the text after *cut*, so that a line of JSON is still known as one."""
    start = text.rfind(b"\n", 0, cut)
    return b'\n"' if start >= 0 and _JSON_LINE.match(text, start, cut) else b""


def without_source(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Leave out the source of each cell if this is a notebook. The first block decides that."""
    blocks = iter(blocks)
    first = next(blocks, b"")
    blocks = itertools.chain([first], blocks)
    return _outputs(blocks) if _NOTEBOOK.match(first) else blocks


def _outputs(blocks: Iterable[bytes]) -> Iterator[bytes]:
    held, in_list, in_string = b"", False, False
    for block in blocks:
        text, at = _without_escaped_quotes(held + block), 0
        # A backslash at the end escapes the first character of the next block.
        end = len(text) - text.endswith(b"\\")
        while at < end:
            if in_string or in_list:
                skipped = (_STRING if in_string else _BETWEEN_STRINGS).match(text, at, end)
                assert skipped is not None
                at = skipped.end()
                if at < end:
                    in_list = in_list and text[at : at + 1] == b'"'
                    in_string = in_list and not in_string
                    at += 1
            elif source := _SOURCE.search(text, at):
                yield text[at : source.start()]
                at, in_list, in_string = source.end(), source[1] == b"[", source[1] == b'"'
            else:
                end = max(at, len(text) - _LONGEST_KEY)
                yield text[at:end]
                at = end
        held = text[at:]
    yield held


def _without_escaped_quotes(text: bytes) -> bytes:
    """Afterwards, every quote starts or ends a string, and every backslash starts an escape."""
    return text.replace(b"\\\\", BACKSLASH).replace(b'\\"', b"'")


def _decode(text: bytes) -> bytes:
    for escape, meant in ((b"\\n", b"\n"), (b"\\r", b"\n"), (b"\\t", b"\t")):
        text = text.replace(escape, meant)
    text = text.replace(b"\\b", b"").replace(b"\\f", b"")
    return _UNICODE.sub(_character, text).replace(BACKSLASH, b"\\")


def _character(escape: re.Match[bytes]) -> bytes:
    code = int(escape[1], 16)
    return bytes([code]).lower() if code == 27 or 32 <= code < 127 else b""
