"""A file with one shell command on each line."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress

from .._launch.naming import shell_words
from ..errors import InvalidRequestError

_LARGEST, _MOST_JOBS = 16 * 2**20, 100_000
#: Linux takes no single argument of 128 KiB.
_LONGEST_LINE = 100_000
#: These commands change only their own shell. So do plain assignments.
_ONLY_PREPARES = (
    r"(cd|export|unset|set|wait|conda activate|module (load|unload|purge))(\s.*)?"
    r"|(source|\.)\s+(\S*/)?(activate|\.bashrc)(\s.*)?|(\w+=[\w./:,+-]*\s*)+(#.*)?"
)
#: With any of these, a line may run another command or write a file.
_DOES_MORE = r"[;&|<>`(]"
#: A line with none of these, and no keyword at its start, is sure to be a whole command.
_HAS_SYNTAX = (
    r"""[;&|<>`(){}'"[]|^(for|while|until|if|then|elif|else|fi|case|esac|do|done|select|in)\b"""
)
#: The shell parses all of a line before it runs the `return` that stands first, and runs no more.
_CHECK = 'check() { eval "return 0; $1"; }\n'


def shell() -> str:
    """Returns bash if there is one. People try their lines in it, and sh has no `source`."""
    return shutil.which("bash") or "/bin/sh"


def read_commands(path: str) -> list[str]:
    name = "standard input" if path == "-" else repr(path)
    commands: dict[int, str] = {}
    for number, command in _commands(_lines(path, name), name):
        _check(command, f"Line {number} of {name}")
        commands[number] = command
        if len(commands) > _MOST_JOBS:
            raise _refusal(f"{name} has more than {_MOST_JOBS:,} commands.")
    if not commands:
        raise _refusal(f"There is no command in {name}.")
    if number_of_bad := _first_syntax_error(commands):
        raise _refusal(
            f"Line {number_of_bad} of {name} is not a whole shell command. Each must stand on one "
            "line."
        )
    return list(commands.values())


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


def _commands(lines: list[str], name: str) -> Iterator[tuple[int, str]]:
    """Yields each command, with its lines joined, and the number of its first line."""
    first, unfinished = 0, ""
    for number, line in enumerate(lines, 1):
        if unfinished:
            line = line.rstrip()
        else:  # Files that were joined with `cat` have a byte-order mark in the middle.
            first, line = number, line.removeprefix("\ufeff").strip()
        if line.lstrip().startswith("#") or not (line or unfinished):
            continue
        command, unfinished = unfinished + line, ""
        # Counting characters first keeps a command of many short lines from being encoded for each.
        if 4 * len(command) > _LONGEST_LINE and len(command.encode()) > _LONGEST_LINE:
            raise _refusal(f"Line {first} of {name} is longer than {_LONGEST_LINE:,} bytes.")
        if _is_continued(line):
            unfinished = command[:-1]
        else:
            yield first, command
    if unfinished:
        raise _refusal(f"{name} ends in a backslash, in the middle of a command.")


def _is_continued(line: str) -> bool:
    """Returns whether the line ends in a backslash that is neither escaped nor in a comment."""
    if (len(line) - len(line.rstrip("\\"))) % 2 == 0:
        return False
    if not re.search(r"\s#", line):
        return True
    try:
        _words(line)
    except ValueError:  # The backslash has nothing left to escape.
        return True
    return False


def _check(command: str, where: str) -> None:
    """Refuses a command only if it is certain not to do what its writer has meant."""
    if "\0" in command:
        raise _refusal(f"{where} has a NUL character. Save the file as UTF-8, and not as UTF-16.")
    if _ends_in_the_background(command):
        raise _refusal(f"{where} ends in `&`, so its job would end at once. Leave that out.")
    if re.fullmatch(_ONLY_PREPARES, command) and not re.search(_DOES_MORE, command):
        raise _refusal(
            f"{where} would have no effect, since each line gets a shell of its own. Do it before "
            "`submit`, or join it to each command with `&&`."
        )


def _ends_in_the_background(command: str) -> bool:
    # `shlex` drops quotes and escapes, so the text has to show that the `&` is a bare one.
    if re.search(r"[^\\&]&(\s+#.*)?$", command):
        with suppress(ValueError):
            return _words(command)[-1] == "&"
    return False


def _words(line: str) -> list[str]:
    # For `shlex`, but not for a shell, a comment can also begin in the middle of a word.
    return list(shell_words(re.sub(r"(?<=\S)#", "_", line)))


def _first_syntax_error(commands: dict[int, str]) -> int | None:
    """Returns the line number of the first command that the shell cannot parse.

    One shell parses them all, since starting one for each would take far longer than `submit`.
    """
    doubtful = {number: text for number, text in commands.items() if re.search(_HAS_SYNTAX, text)}
    if not doubtful:
        return None
    with tempfile.TemporaryFile() as script:
        script.write(_CHECK.encode())
        script.writelines(f"check {shlex.quote(c)} && echo\n".encode() for c in doubtful.values())
        script.seek(0)
        env = {"PATH": os.defpath}  # With BASH_ENV, the shell would first run a file of the user's.
        output = subprocess.run(
            [shell(), "-e"], stdin=script, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env
        ).stdout
    # An empty line stands for each good command, and anything else is the shell's complaint. That
    # includes its mere warning about a here-document.
    good = len(output) - len(output.lstrip(b"\n"))
    return list(doubtful)[good] if good < len(doubtful) else None


def _refusal(problem: str) -> InvalidRequestError:
    return InvalidRequestError(problem[0].upper() + problem[1:], fix="Nothing was queued.")
