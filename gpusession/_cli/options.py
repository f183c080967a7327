"""The options that several commands share."""

import argparse
import os
import textwrap
import time
from typing import Any

from .._core.choice import Choice, parse_choice
from .._core.durations import is_clock_form, parse_duration
from .._core.moments import parse_moment
from .._core.request import parse_request
from ..errors import InvalidRequestError

MEM_VARIABLE = "GPUSESSION_MEM"
_FLAG: dict[str, Any] = {"action": "store_const", "const": True}
_SIZES = "a size (8G), a share (30%%), auto, auto from a size up (8G+), or all"
#: The options of a job, by the names that the store gives them.
_JOB_OPTIONS: dict[str, dict[str, Any]] = {
    "mem": {"help": _SIZES},
    "count": {"type": int, "metavar": "N", "help": "how many GPUs"},
    "devices": {"help": "indices or UUIDs to choose from, such as 2,0"},
    "model": {"metavar": "NAME", "help": "part of a GPU's name, or several, such as H100,A100"},
    "timeout": {"metavar": "TIME", "help": "how long to wait, such as 90s or 2h"},
    "max_time": {"metavar": "TIME", "help": "end the command after this long, such as 1:30:00"},
    "priority": {
        "choices": ["normal", "low"],
        "help": "low waits behind normal requests, and is parked for them",
    },
    "label": {"help": "what others see"},
    "mps": {**_FLAG, "help": "run under NVIDIA MPS, with a hard limit"},
    "strict": {**_FLAG, "help": "end the command if it exceeds its budget or leaves its GPU"},
}
_DEFAULTS = {
    "mem": f"{MEM_VARIABLE}, or else all",
    "count": "1",
    "timeout": "for ever",
    "label": "the command",
}
JOB_OPTIONS = tuple(_JOB_OPTIONS)


def add_job_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options of a new job, and its command."""
    for name, arguments in _JOB_OPTIONS.items():
        if name in _DEFAULTS:
            arguments = {**arguments, "help": f"{arguments['help']}; default: {_DEFAULTS[name]}"}
        parser.add_argument(f"--{name.replace('_', '-')}", **arguments)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def add_changes(parser: argparse.ArgumentParser, *names: str) -> None:
    """Adds options that replace those which a job already has."""
    for name in names:
        parser.add_argument(f"--{name.replace('_', '-')}", **_JOB_OPTIONS[name])


def job_options(parsed: argparse.Namespace) -> dict[str, Any]:
    """Returns those that were given, spelled as every release reads them. `--mem all` is None."""
    given = {name: getattr(parsed, name, None) for name in JOB_OPTIONS}
    options = {name: value for name, value in given.items() if value is not None}
    if _is_all(options.get("mem", "")):
        options["mem"] = None
    for name in ("timeout", "max_time"):
        if is_clock_form(options.get(name)):
            options[name] = f"{parse_duration(name, options[name]):.0f}s"
    return options


def new_job_options(parsed: argparse.Namespace) -> dict[str, Any]:
    """Like `job_options`, with the default for `--mem` that the environment gives."""
    options = job_options(parsed)
    default = os.environ.get(MEM_VARIABLE, "").strip()
    if "mem" not in options and default and not _is_all(default):
        try:
            parse_request(default)
        except InvalidRequestError as error:
            problem = f"{MEM_VARIABLE}{error.problem.removeprefix('mem')}"
            raise InvalidRequestError(problem, fix=error.fix) from None
        options["mem"] = default
    return {name: value for name, value in options.items() if value is not None}


def _is_all(mem: str) -> bool:
    return mem.strip().lower() == "all"


def command_argv(parsed: argparse.Namespace) -> list[str]:
    argv: list[str] = parsed.command
    return argv[1:] if argv[:1] == ["--"] else argv


def add_choice(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """Adds the ways of choosing jobs. *default* says which are meant if none is used."""
    description = "These add up." + (f" With none of them, it covers {default}." if default else "")
    add = parser.add_argument_group("choosing jobs", textwrap.fill(description, 76)).add_argument
    add("jobs", nargs="*", metavar="JOB", help="an id, or a range such as 3-7")
    several: dict[str, Any] = {"action": "append", "default": []}
    add("--label", dest="labels", metavar="L", **several, help="every job with this label")
    add("--batch", type=int, metavar="ID", **several, help="every job that was submitted with ID")


def choice_of(parsed: argparse.Namespace) -> Choice:
    return parse_choice(parsed.jobs, parsed.labels, parsed.batch)


def required_choice(parsed: argparse.Namespace) -> Choice:
    if choice := choice_of(parsed):
        return choice
    raise InvalidRequestError(
        "No job was chosen.", fix="Give ids, a range such as 3-7, --label L or --batch ID."
    )


def since_of(parsed: argparse.Namespace) -> float | None:
    return None if parsed.since is None else parse_moment("--since", parsed.since, time.time())
