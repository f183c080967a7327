"""Takes a log out of JSON: the records of a logging service, or a Jupyter notebook.

No file is parsed as one document, since it may be huge or cut short. `json` decodes one record at
a time, or one string at a time where there is no whole record.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator

from .decoding import BLOCK

#: A line that holds a record, perhaps after a time, or that is a part of an indented document.
_JSON_LINE = re.compile(r'\n(?:[ \t]{0,64}"|([^\n"{]{0,200})\{ ?")[^\n]*')
_NOTEBOOK = re.compile(r'\s*\{(?s:.*?)"(?:cell_type|nbformat)"\s{0,64}:')
#: The keys under which logging services keep the line that the program wrote.
_MESSAGE_KEYS = frozenset({"log", "message", "msg", "text", "textpayload", "line"})
_LONGEST_ESCAPE = len(r"\u001b")
_STRING_DECODER = json.JSONDecoder(strict=False)

#: The JSON syntax that comes before a string, and then that string, decoded.
_Token = tuple[str, str]


def unpack(text: str) -> str:
    """Return *text* with each line of JSON replaced by the plain text in it."""
    if '"' not in text:
        return text
    reader = _RecordReader()
    lines = _JSON_LINE.sub(reader.read_line, text)
    return "".join(reader.other_fields) + lines


def continuation(text: str, cut: int) -> str:
    """Return what must precede ``text[cut:]`` for a line of JSON that is cut there to be read."""
    start = text.rfind("\n", 0, cut)
    if start < 0 or not _JSON_LINE.match(text, start, cut):
        return ""
    _, rest = _complete_strings(text[start:cut])
    _, reopening = _unfinished_string(rest)
    return '\n""' + reopening  # The empty string marks the line as JSON.


def notebook_outputs(blocks: Iterable[str]) -> Iterator[str]:
    """Yield the text of a notebook without the source of its cells, and any other log unchanged.

    The first block decides whether it is a notebook.
    """
    blocks = iter(blocks)
    first = next(blocks, "")
    blocks = itertools.chain([first], blocks)
    if not _NOTEBOOK.match(first):
        yield from blocks
        return
    key = previous = ""
    for tokens in _document_tokens(blocks):
        kept = []
        for syntax, string in tokens:
            if syntax.lstrip().startswith(":"):
                key = previous
            previous = string
            kept.append((syntax, "" if key == "source" else string))
        yield _join(kept)


class _RecordReader:
    """Reads lines of JSON, and keeps the messages of records apart from their other fields.

    Docker makes a record of each line. A message that was wrapped over several lines is whole again
    only if nothing comes between them.
    """

    def __init__(self) -> None:
        self.other_fields: list[str] = []
        self._messages: list[str] = []
        self._decoder = json.JSONDecoder(object_pairs_hook=self._flatten, strict=False)

    def read_line(self, match: re.Match[str]) -> str:
        """Return the plain text of a line that `_JSON_LINE` has matched."""
        line, prefix = match[0], match[1]
        if prefix is None:
            return _decode_fragment(line)
        self._messages.clear()
        try:
            record, end = self._decoder.raw_decode(line, len(prefix) + 1)
        except (ValueError, RecursionError):  # It is cut short, too deep, or not JSON after all.
            return _decode_fragment(line)
        fields = f"\n{prefix}{record}"
        if end < len(line):
            fields += _decode_fragment(line[end:])
        if not self._messages:
            return fields
        self.other_fields.append(fields)
        return "\n" + "\n".join(self._messages)

    def _flatten(self, pairs: list[tuple[str, object]]) -> str:
        """Return an object as lines of text, without its messages, which go to `_messages`."""
        fields = []
        for key, value in pairs:
            if isinstance(value, list):
                fields.append(f"{key}:{_flatten_list(value)}")
            elif isinstance(value, str) and key.lower() in _MESSAGE_KEYS:
                self._messages.append(value)
            else:
                fields.append(f"{key}:{value}")
        return "{" + "\n".join(fields) + "}"


def _flatten_list(items: list[object]) -> str:
    lines = (_flatten_list(item) if isinstance(item, list) else str(item) for item in items)
    return "[" + "\n".join(lines) + "]"


def _decode_fragment(text: str) -> str:
    """Return a part of a JSON document with its strings decoded."""
    tokens, rest = _complete_strings(text)
    last, _ = _unfinished_string(rest)
    return _join([*tokens, last])


def _document_tokens(blocks: Iterable[str]) -> Iterator[list[_Token]]:
    """Yield the strings of a JSON document. One that is longer than a block comes in parts."""
    rest = ""
    for block in blocks:
        tokens, rest = _complete_strings(rest + block)
        if len(rest) > BLOCK:
            part, rest = _unfinished_string(rest)
            tokens.append(part)
        yield tokens
    last, _ = _unfinished_string(rest)
    yield [last]


def _complete_strings(text: str) -> tuple[list[_Token], str]:
    """Decode the strings in *text* up to the first that is cut or invalid, and return the rest."""
    tokens = []
    position = 0
    while (quote := text.find('"', position)) >= 0:
        try:
            string, end = _STRING_DECODER.raw_decode(text, quote)
        except json.JSONDecodeError:
            break
        tokens.append((text[position:quote], string))
        position = end
    return tokens, text[position:]


def _unfinished_string(rest: str) -> tuple[_Token, str]:
    """Decode what `_complete_strings` has left, as if the string in it were closed.

    Also return the text that opens the string again, with any escape that the cut has split. What
    is not JSON after all, such as a Windows path in quotes, is left as it is.
    """
    syntax, quote, content = rest.partition('"')
    if quote:
        for split_off in range(min(_LONGEST_ESCAPE, len(content) + 1)):
            end = len(content) - split_off
            try:
                string = _STRING_DECODER.decode(f'"{content[:end]}"')
            except json.JSONDecodeError:
                continue
            return (syntax, string), quote + content[end:]
    return (rest, ""), ""


def _join(tokens: Iterable[_Token]) -> str:
    """Join tokens into text. A comma between two strings becomes the end of a line."""
    parts = []
    for syntax, string in tokens:
        parts.append("\n" if syntax.strip() == "," else syntax)
        parts.append(string)
    return "".join(parts)
