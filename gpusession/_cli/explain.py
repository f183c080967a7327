"""``gpusession explain``."""

import argparse
import dataclasses
import json
import shutil
import sys
import textwrap
from typing import BinaryIO

from .._explain import Cause, explain_stream
from .._explain.text import BLOCK
from ..errors import InvalidRequestError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", nargs="?", default="-", help="a log; standard input by default"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def execute(options: argparse.Namespace) -> int:
    causes = _read(options.file)
    if options.json:
        print(json.dumps({"causes": [dataclasses.asdict(cause) for cause in causes]}))
    elif causes:
        print("\n\n".join(_section(place, cause) for place, cause in enumerate(causes, 1)))
    else:
        print("No known GPU failure in this log. `gpusession doctor` examines the machine.")
    return 0


def _read(path: str) -> list[Cause]:
    try:
        if path != "-":
            with open(path, "rb") as file:
                return _explain(file)
        if sys.stdin is None:
            raise InvalidRequestError("Standard input is closed.", fix="Name a log file.")
        if sys.stdin.isatty():
            print("Paste the log, then press Ctrl-D (Ctrl-Z on Windows).", file=sys.stderr)
        return _explain(sys.stdin.buffer)
    except OSError as error:
        name = "standard input" if path == "-" else repr(path)
        raise InvalidRequestError(f"Cannot read {name}: {error.strerror or error}.") from None


def _explain(file: BinaryIO) -> list[Cause]:
    # By lines from a terminal, where a read of a whole block would need a second Ctrl-D.
    return explain_stream(file if file.isatty() else iter(lambda: file.read(BLOCK), b""))


def _section(place: int, cause: Cause) -> str:
    lines = [f"{place}. {cause.cause}"]
    for title, text in (("Evidence", cause.evidence), ("Check", cause.check), ("Fix", cause.fix)):
        lines += textwrap.wrap(
            text,
            min(max(shutil.get_terminal_size().columns, 40), 100),
            initial_indent=f"   {title + ':':<10}",
            subsequent_indent=" " * 13,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return "\n".join(lines)
