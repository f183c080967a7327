"""What a command or a call is known by: to everyone in the ledger, and to its own history."""

import functools
import os
import re
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile, groupby, islice
from typing import Any

from .._claim.caller import program_name
from .._core.request import Identity, Request
from .._core.text import LONGEST_LABEL

#: Programs that only start the command that follows them.
_WRAPPERS = ("env", "ionice", "nice", "nohup", "numactl", "stdbuf", "taskset", "time", "timeout")
_OWN_MODULE = r"(?!torch\.distributed|cProfile|pdb|debugpy|coverage|accelerate)[\w.]+"
_PYTHONS = r"python|torchrun|accelerate|uv|conda|poetry|pixi"
#: What a line does to its shell before its real work.
PREPARATION = r"(cd|export|unset|set|(source|\.) \S*(activate|rc)|conda activate|module)( .*)?"


@dataclass
class Alias:
    """A task of an integration. It is labelled and sized as the user's own call would be."""

    run: functools.partial[Any]
    function: Callable[..., Any]
    arguments: object

    def __call__(self) -> Any:
        return self.run()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.run,)  # The worker needs nothing else.


def label(words: Sequence[str]) -> str:
    """The program and its script or module. Other arguments may be secrets, and all see a label."""
    program, script = _program_and_script(words)
    return f"{program} {os.path.basename(script)}".strip()


def main_command(line: str) -> list[str]:
    """The words of the command in a shell's *line* that does its work. Only for naming it."""
    words = line[:1000].split()
    if set(line) & set("\"'#;&|"):
        lexer = shlex.shlex(line[:1000], posix=True, punctuation_chars=";&|")
        lexer.whitespace_split, words = True, []
        with suppress(ValueError):
            words.extend(lexer)
    groups = (group for joins, group in groupby(words, lambda w: not w.strip(";&|")) if not joins)
    # A setting before the program may be a secret too.
    commands = [list(dropwhile(lambda w: not re.fullmatch(r"[\w./~+-]+", w), g)) for g in groups]
    commands = [c for c in commands if c and not re.fullmatch(PREPARATION, " ".join(c[:2]))]
    scripts = [command for command in commands if _program_and_script(command)[1]]
    return next(iter(scripts + commands), ["sh"])


def identity_of_command(
    words: Sequence[str], folder: str | None, options: Mapping[str, Any]
) -> Identity:
    named = words
    if os.path.basename(words[0]) in ("bash", "sh") and list(words[1:-1]) == ["-c"]:
        named, words = main_command(words[2]), words[2].split()
    program, script = _program_and_script(named)
    job = options.get("label") or (folder, os.path.normpath(script.removeprefix("-m ") or program))
    return Identity(repr(job), repr((folder, list(words), options.get("count", 1))))


def name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))[:LONGEST_LABEL]


def identity_of_call(
    request: Request, folder: str | None, function: Callable[..., Any], arguments: object
) -> Identity:
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    module = getattr(inner, "__module__", None)
    name = getattr(inner, "__qualname__", type(inner).__qualname__)
    job = request.label or (folder, program_name() if module == "__main__" else module, name)
    described: object = None
    with suppress(Exception):  # Looking into an object can run the user's code.
        described = _Outline().of([function, arguments])
    return Identity(repr(job), repr((folder, name, described, request.count)))


class _Outline:
    """Arguments, in a form that is the same in every process. An array counts by its shape.

    A pickle would not do, since it has a new random number for each class of the main script.
    """

    def __init__(self) -> None:
        self._left = 1000

    def of(self, thing: Any, depth: int = 0) -> object:
        self._left -= 1
        if thing is None or isinstance(thing, (bool, int, float, complex, os.PathLike)):
            return repr(thing)
        if isinstance(thing, (str, bytes)):
            return len(thing), thing[:1000]
        if self._left < 0 or depth > 8 or isinstance(thing, (type, type(os))):
            return getattr(thing, "__name__", type(thing).__name__)
        if hasattr(type(thing), "shape"):
            if thing.shape == ():
                return repr(thing)
            return str(thing.shape), str(getattr(thing, "dtype", ""))
        parts = [self.of(part, depth + 1) for part in islice(_parts(thing), 200)]
        if isinstance(thing, (set, frozenset, Mapping)):
            parts.sort(key=repr)
        size = len(thing) if isinstance(thing, (list, tuple, dict)) else None
        return getattr(thing, "__qualname__", type(thing).__name__), size, parts


def _parts(thing: Any) -> Any:
    if isinstance(thing, Mapping):
        return thing.items()
    if isinstance(thing, (list, tuple, set, frozenset, range)):
        return thing
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if hasattr(thing, "__self__"):
        return [thing.__self__]
    if hasattr(thing, "__closure__"):
        return [thing.__defaults__, *(cell.cell_contents for cell in thing.__closure__ or ())]
    slots = [(name, getattr(thing, name, None)) for name in getattr(thing, "__slots__", ())]
    return [*getattr(thing, "__dict__", {}).items(), *slots]


def _program_and_script(words: Sequence[str]) -> tuple[str, str]:
    names = [os.path.basename(word) for word in words]
    start = 0
    if names[0] in _WRAPPERS:
        programs = (
            n for n in range(1, len(words)) if shutil.which(words[n]) and names[n] not in _WRAPPERS
        )
        start = next(programs, 0)
    program, arguments = names[start], words[start + 1 :]
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if word == "-m" and re.fullmatch(_OWN_MODULE, following) and re.match(_PYTHONS, program):
            return program, f"-m {following}"
        if re.fullmatch(r"[^\s=]+\.(py|sh|ipynb|R|jl)", word):
            return program, word
    return program, ""
