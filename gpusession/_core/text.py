"""Other people's text, made safe to show."""

import re
from collections.abc import Sequence
from typing import NamedTuple

LONGEST_LABEL = 200


def inert(text: str, longest: int | None = LONGEST_LABEL) -> str:
    """Shorten the text, and replace its escape codes, line breaks and direction marks."""
    text = text[:longest]
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else "?" for c in text)


def spreadsheet_cell(text: str) -> str:
    """Keep a spreadsheet from running text as a formula. Some also split cells at a semicolon."""
    return re.sub(r"(^|;)(?=[\s\"]*[-=+@])", r"\1'", inert(text, None))


class Table(NamedTuple):
    """A small table for a terminal or a notebook."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]

    def text(self) -> str:
        lines = [self.headings, *self._cells()] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        padded = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        return "\n".join([self.title, *padded])

    def html(self) -> str:
        from html import escape

        def row(tag: str, cells: Sequence[str]) -> str:
            # Notebooks would typeset what stands between two dollar signs.
            safe = (escape(cell).replace("$", "<span>$</span>") for cell in cells)
            return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in safe) + "</tr>"

        head = row("th", self.headings) if self.rows else ""
        body = "".join(row("td", cells) for cells in self._cells())
        return f"<table><caption>{escape(self.title)}</caption>{head}{body}</table>"

    def _cells(self) -> list[list[str]]:
        return [["" if cell is None else inert(str(cell)) for cell in row] for row in self.rows]
