"""The command ``gpusession explain``, which names the likely causes of a failure in a log."""

import argparse
import dataclasses
import glob
import json
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable

from .._caps import console
from .._explain import Cause, decoding, explain_texts, files
from ..errors import InvalidRequestError

_EXIT_UNREADABLE = 2


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", metavar="FILE", nargs="*", help="a log or a notebook; standard input by default"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def execute(options: argparse.Namespace) -> int:
    paths = [path for name in options.files or ["-"] for path in _expand_wildcards(name)]
    if len(paths) > 1:
        return _explain_several(paths, options.json)
    causes = _explain_file(paths[0])
    if options.json:
        print(json.dumps({"causes": _as_dicts(causes)}))
    else:
        print(_format_report(causes))
    return 0


def _explain_several(paths: list[str], as_json: bool) -> int:
    results: list[dict[str, object]] = []
    for path in paths:
        try:
            causes = _explain_file(path)
        except InvalidRequestError as error:
            console.say(str(error))
            results.append({"file": path, "causes": None, "error": str(error)})
            continue
        results.append({"file": path, "causes": _as_dicts(causes), "error": None})
        if not as_json:
            print(f"==> {_printable_name(path)} <==\n{_format_report(causes)}\n", flush=True)
    if as_json:
        print(json.dumps({"files": results}))
    return _EXIT_UNREADABLE if any(result["error"] for result in results) else 0


def _expand_wildcards(name: str) -> list[str]:
    """Return the files that *name* matches. Windows' shells leave that to the program."""
    if not re.search(r"[*?]", name) or os.path.lexists(name):
        return [name]
    return sorted(glob.glob(name)) or [name]


def _explain_file(path: str) -> list[Cause]:
    """Return the causes in a file, or in standard input for "-". Raise if it cannot be read."""
    name = "standard input" if path == "-" else repr(path)
    try:
        if path == "-":
            return _explain_logs(name, [_read_standard_input()])
        with files.open_logs(path) as logs:
            return _explain_logs(name, logs)
    except files.READ_ERRORS as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequestError(f"Cannot read {name}: {reason}.") from None


def _explain_logs(name: str, logs: Iterable[Iterable[bytes]]) -> list[Cause]:
    """Return the causes in the logs. Raise if there are none, but some text was skipped."""
    skipped: list[str] = []
    causes = explain_texts(decoding.decode(log, skipped.append) for log in logs)
    if skipped:
        problem = f"Cannot read all of {name}: {skipped[0]}."
        if not causes:
            raise InvalidRequestError(problem, fix="Save the added text in a file of its own.")
        console.say(problem)
    return causes


def _read_standard_input() -> Iterable[bytes]:
    if sys.stdin is None:
        raise InvalidRequestError("Standard input is closed.", fix="Name a log file.")
    if sys.stdin.isatty():
        print("Paste the log, then press Ctrl-D (Ctrl-Z on Windows).", file=sys.stderr)
        # By lines, since a read of a whole block would need a second Ctrl-D.
        return sys.stdin.buffer
    return files.blocks(sys.stdin.buffer)


def _as_dicts(causes: list[Cause]) -> list[dict[str, str]]:
    return [dataclasses.asdict(cause) for cause in causes]


def _printable_name(path: str) -> str:
    """Return a file's name with control characters, and any that stdout cannot encode, escaped."""
    if path == "-":
        return "standard input"
    name = path if path.isprintable() else repr(path)
    encoding = getattr(sys.stdout, "encoding", None) or "ascii"
    return name.encode(encoding, "backslashreplace").decode(encoding)


def _format_report(causes: list[Cause]) -> str:
    if not causes:
        return "No known GPU failure in this log. `gpusession doctor` examines the machine."
    return "\n\n".join(_format_cause(place, cause) for place, cause in enumerate(causes, 1))


def _format_cause(place: int, cause: Cause) -> str:
    width = min(max(shutil.get_terminal_size().columns, 40), 100)
    lines = [f"{place}. {cause.cause}"]
    for title, text in (("Evidence", cause.evidence), ("Check", cause.check), ("Fix", cause.fix)):
        lines += textwrap.wrap(
            text,
            width,
            initial_indent=f"   {title + ':':<10}",
            subsequent_indent=" " * 13,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return "\n".join(lines)
