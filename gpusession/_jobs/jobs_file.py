"""A file with one shell command on each line."""

import io
import re
import shutil
import subprocess
import sys

from ..errors import InvalidRequestError
from .naming import PREPARATION

_LARGEST, _MOST_JOBS = 16 * 2**20, 100_000
#: Linux takes no single argument of 128 KiB.
_LONGEST_LINE = 100_000


def shell() -> str:
    """People try their lines in bash, and plain sh has no `source`."""
    return shutil.which("bash") or "/bin/sh"


def read_commands(path: str) -> list[str]:
    name = "standard input" if path == "-" else repr(path)
    commands, unfinished = [], ""
    for number, line in enumerate(_lines(path, name), 1):
        # Files that were joined with `cat` have a byte-order mark in the middle.
        line = line.removeprefix("\ufeff").strip() if not unfinished else line.rstrip()
        if line.lstrip().startswith("#") or not (line or unfinished):
            continue
        line, unfinished = unfinished + line, ""
        if (code := _code(line)).endswith("\\"):
            unfinished = line[:-1]
        else:
            _check(line, code, f"Line {number} of {name}")
            commands.append(line)
        if len(commands) > _MOST_JOBS or len(unfinished) > _LONGEST_LINE:
            break
    if unfinished:
        raise _refusal(f"{name} ends in a backslash, in the middle of a command.")
    if len(commands) > _MOST_JOBS:
        raise _refusal(f"{name} has more than {_MOST_JOBS:,} commands.")
    if not commands:
        raise _refusal(f"There is no command in {name}.")
    return commands


def _lines(path: str, name: str) -> list[str]:
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(_LARGEST + 1)
        if len(data) > _LARGEST:
            raise _refusal(f"{name} is larger than {_LARGEST // 2**20} MiB.")
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read().rstrip().split("\n")
    except (OSError, AttributeError) as error:
        raise _refusal(
            f"{name} cannot be read: {getattr(error, 'strerror', 'it is closed')}."
        ) from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise _refusal(
            f"Line {line} of {name} is not UTF-8 text. Save the file as UTF-8."
        ) from None


def _code(line: str) -> str:
    """The line without its comment, and with an x for whatever is quoted or escaped."""
    unquoted = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", "x", line[: 2 * _LONGEST_LINE])
    return re.split(r"\s#", unquoted, maxsplit=1)[0].rstrip()


def _check(command: str, code: str, where: str) -> None:
    if "\0" in command:
        raise _refusal(f"{where} has a NUL character. Save the file as UTF-8, and not as UTF-16.")
    if len(command.encode()) > _LONGEST_LINE:
        raise _refusal(f"{where} is longer than {_LONGEST_LINE:,} bytes.")
    if re.search(r"[^&]&$", code):
        raise _refusal(f"{where} ends in `&`, so its job would end at once. Leave that out.")
    if not re.search("[;&|]", code) and re.fullmatch(rf"{PREPARATION}|wait|\w+=\S*", code):
        raise _refusal(
            f"{where} would have no effect, since each line gets a shell of its own. Do it before "
            "`submit`, or join it to each command with `&&`."
        )
    if _is_doubtful(command) or "<<" in code:
        checked = subprocess.run([shell(), "-n", "-c", command.encode()], capture_output=True)
        if checked.returncode != 0 or b"here-document" in checked.stderr:
            raise _refusal(f"{where} is not a whole shell command. Each must stand on one line.")


def _is_doubtful(command: str) -> bool:
    """Asking the shell about every line would take longer than all the rest of `submit`."""
    first, last = command.split()[0], command.split()[-1]
    unpaired = (
        command.count('"') % 2 or command.count("'") % 2 or command.count("(") != command.count(")")
    )
    return (
        bool(unpaired)
        or first in ("for", "while", "if", "case", "do", "then")
        or last in ("&&", "||", "|", "{")
    )


def _refusal(problem: str) -> InvalidRequestError:
    return InvalidRequestError(problem[0].upper() + problem[1:], fix="Nothing was queued.")
