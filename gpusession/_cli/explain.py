"""``gpusession explain``."""

import argparse
import dataclasses
import fileinput
import glob
import json
import os
import re
import shutil
import sys
import textwrap
import zlib
from typing import BinaryIO

from .._caps import console
from .._explain import Cause, explain_stream
from .._explain.text import BLOCK
from ..errors import InvalidRequestError

_UNREADABLE = 2
#: Read as text, these would seem to hold no failure. `fileinput` knows only ".gz" and ".bz2".
_ARCHIVE = (
    r"(?i:\.(?:zip|7z|rar|xz|lzma|lz4|lzo?|zstd?|br|gzip|bz|bzip2|t[gx]z|tbz2?))"
    r"$|\.(?:Z|GZ|BZ2)$"
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", metavar="FILE", nargs="*", help="a log or a notebook; standard input by default"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def execute(options: argparse.Namespace) -> int:
    paths = [path for name in options.files or ["-"] for path in _expand(name)]
    if len(paths) > 1:
        return _several(paths, options.json)
    causes = _read(paths[0])
    print(json.dumps({"causes": _fields(causes)}) if options.json else _report(causes))
    return 0


def _several(paths: list[str], as_json: bool) -> int:
    answers: list[dict[str, object]] = []
    for path in paths:
        try:
            causes = _read(path)
        except InvalidRequestError as error:
            console.say(str(error))
            answers.append({"file": path, "causes": None, "error": str(error)})
            continue
        answers.append({"file": path, "causes": _fields(causes), "error": None})
        if not as_json:
            print(f"==> {_shown(path)} <==\n{_report(causes)}\n", flush=True)
    if as_json:
        print(json.dumps({"files": answers}))
    return _UNREADABLE if any(answer["error"] for answer in answers) else 0


def _expand(name: str) -> list[str]:
    """Windows' shells leave wildcards to the program."""
    is_pattern = re.search(r"[*?]", name) and not os.path.lexists(name)
    return (sorted(glob.glob(name)) if is_pattern else []) or [name]


def _read(path: str) -> list[Cause]:
    if archive := re.search(_ARCHIVE, path):
        raise InvalidRequestError(
            f"Cannot read {path!r}: it is a {archive[0]} archive.",
            fix="Unpack it first. Only logs that end in .gz or .bz2 are unpacked for you.",
        )
    try:
        if path != "-":
            # Before Python 3.10.11 and 3.11.3, this call fails in binary mode.
            with fileinput.hook_compressed(path, "r", encoding="latin-1") as file:
                return _explain(file.buffer)  # type: ignore[attr-defined]
        if sys.stdin is None:
            raise InvalidRequestError("Standard input is closed.", fix="Name a log file.")
        if sys.stdin.isatty():
            print("Paste the log, then press Ctrl-D (Ctrl-Z on Windows).", file=sys.stderr)
        return _explain(sys.stdin.buffer)
    except (OSError, EOFError, zlib.error) as error:
        name = "standard input" if path == "-" else repr(path)
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequestError(f"Cannot read {name}: {reason}.") from None


def _explain(file: BinaryIO) -> list[Cause]:
    # By lines from a terminal, where a read of a whole block would need a second Ctrl-D.
    return explain_stream(file if file.isatty() else iter(lambda: file.read(BLOCK), b""))


def _fields(causes: list[Cause]) -> list[dict[str, str]]:
    return [dataclasses.asdict(cause) for cause in causes]


def _shown(path: str) -> str:
    """A file's name may hold control characters, or letters that the terminal cannot encode."""
    name = "standard input" if path == "-" else path if path.isprintable() else repr(path)
    encoding = getattr(sys.stdout, "encoding", None) or "ascii"
    return name.encode(encoding, "backslashreplace").decode(encoding)


def _report(causes: list[Cause]) -> str:
    if not causes:
        return "No known GPU failure in this log. `gpusession doctor` examines the machine."
    return "\n\n".join(_section(place, cause) for place, cause in enumerate(causes, 1))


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
