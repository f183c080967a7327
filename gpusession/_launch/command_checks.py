"""What can be told about a command from its arguments, before it has a GPU."""

import os
import re
import shlex
from contextlib import suppress
from typing import Any

from .._boot import _gpusession_builds as builds
from .._gpu.machine import Machine
from .._gpu.nvml import Unavailable
from .probe import Probe


def builds_of(argv: list[str]) -> tuple[dict[str, Any], ...]:
    """Returns the frameworks that a Python command is sure to import. Others are checked later."""
    if not builds.wanted() or not re.fullmatch(r"python[\d.]*(exe)?", os.path.basename(argv[0])):
        return ()
    imported = re.findall(r"(?m)^(?:import|from) +(\w+)", _source(argv[1:]))
    names = [name for name in builds.TITLES if name in imported]
    if not names:
        return ()
    with suppress(OSError):
        probe = Probe(argv[0])  # Only the interpreter knows its own path.
        with suppress(Unavailable):
            Machine()  # Meanwhile, what the claim must do anyway.
        result = probe.result(timeout=10)
        return tuple(result.build(name) for name in names if name in result.sites)
    return ()


def _source(arguments: list[str]) -> str:
    first, *rest = [word for word in [*arguments, "", ""] if word not in ("-u", "-B", "-O")]
    if first == "-c":
        return rest[0]
    if os.path.isfile(first):  # Reading a pipe would take the script away from the command.
        with suppress(OSError), open(first, errors="replace") as script:
            # Examples in docstrings are not imports.
            return re.sub(r"(?s)(\"{3}|'{3}).*?\1", "", script.read(2**17))
    return ""


def hint(program: str) -> str:
    if re.match(r"\w+=", program):
        return " Put settings before `gpusession`."
    if " " in program:
        return " Leave out the quotes around the command."
    if program.endswith(".py"):
        return " Did you mean to put `python` before it?"
    if not os.path.isfile(program):
        return ""
    path = shlex.quote(program)
    if os.access(program, os.X_OK):
        return f" Did you mean ./{path}?"
    as_script = " To run it as one script, put `bash` before it." if program.endswith(".sh") else ""
    return (
        f" To queue a job for each of its lines, use `gpusession submit --file {path}`.{as_script}"
    )


def hides_our_path(argv: list[str]) -> str | None:
    """Returns the part of this command, if any, that drops the caps that travel on PYTHONPATH."""
    program = ""
    for word in argv:
        if program == "env" and re.fullmatch(r"-i|-|--ignore-environment|PYTHONPATH(=.*)?", word):
            return f"env {word}"
        if program.startswith("python"):
            if re.match(r"-[bBdOqsuv]*[IES]", word):
                return f"{program} {word}"
            if not re.fullmatch(r"-[bBdOqsuv]+", word):
                return None
        elif not re.match(r"-|\w+=", word):
            program = os.path.basename(word)
    return None
