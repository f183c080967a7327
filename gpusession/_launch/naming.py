"""What a command is known by: to everyone in the ledger, and to its own history."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile, groupby
from typing import Any

from .._core.request import Identity

#: Programs that only start the command that follows them.
_WRAPPERS = ("env", "ionice", "nice", "nohup", "numactl", "stdbuf", "taskset", "time", "timeout")
_OWN_MODULE = r"(?!torch\.distributed|cProfile|pdb|debugpy|coverage|accelerate)[\w.]+"
_PYTHONS = r"python|torchrun|accelerate|uv|conda|poetry|pixi"
#: What a line does to its shell before its real work.
_PREPARATION = r"(cd|export|unset|set|(source|\.) \S*(activate|rc)|conda activate|module)( .*)?"


def label(argv: Sequence[str]) -> str:
    """Returns the program and its script or module. Other arguments may be secrets."""
    program, script = _program_and_script(argv)
    return f"{program} {os.path.basename(script)}".strip()


def main_command(line: str) -> list[str]:
    """Returns the command in a shell's *line* that does its work. It serves only to name it."""
    words = line[:1000].split()
    if set(line) & set("\"'#;&|"):
        words = []
        with suppress(ValueError):  # The line is cut short, perhaps inside quotes.
            words.extend(shell_words(line[:1000]))
    commands = []
    for is_operator, group in groupby(words, lambda word: not word.strip(";&|")):
        # A setting before the program may be a secret too.
        command = list(dropwhile(lambda word: not re.fullmatch(r"[\w./~+-]+", word), group))
        if command and not is_operator and not re.fullmatch(_PREPARATION, " ".join(command[:2])):
            commands.append(command)
    scripts = [command for command in commands if _program_and_script(command)[1]]
    return next(iter(scripts + commands), ["sh"])


def shell_words(line: str) -> Iterator[str]:
    """Yields the words and operators of a shell's *line*, without its comment.

    Raises `ValueError` if the line ends inside quotes or after a backslash.
    """
    lexer = shlex.shlex(line, posix=True, punctuation_chars=";&|")
    lexer.whitespace_split = True
    return iter(lexer)


def identity_of_command(
    argv: Sequence[str], folder: str | None, options: Mapping[str, Any]
) -> Identity:
    named = argv
    if os.path.basename(argv[0]) in ("bash", "sh") and list(argv[1:-1]) == ["-c"]:
        named, argv = main_command(argv[2]), argv[2].split()
    program, script = _program_and_script(named)
    job = options.get("label") or (folder, os.path.normpath(script.removeprefix("-m ") or program))
    return Identity(repr(job), repr((folder, list(argv), options.get("count", 1))))


def _program_and_script(argv: Sequence[str]) -> tuple[str, str]:
    names = [os.path.basename(word) for word in argv]
    start = 0
    if names[0] in _WRAPPERS:
        programs = (
            n for n in range(1, len(argv)) if shutil.which(argv[n]) and names[n] not in _WRAPPERS
        )
        start = next(programs, 0)
    program, arguments = names[start], argv[start + 1 :]
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if word == "-m" and re.fullmatch(_OWN_MODULE, following) and re.match(_PYTHONS, program):
            return program, f"-m {following}"
        if re.fullmatch(r"[^\s=]+\.(py|sh|ipynb|R|jl)", word):
            return program, word
    return program, ""
