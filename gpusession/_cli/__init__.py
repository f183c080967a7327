"""The ``gpusession`` command. Each subcommand is a module with `configure` and `execute`."""

import errno
import importlib
import sys
from collections.abc import Collection, Sequence
from types import ModuleType
from typing import NoReturn

from .. import __version__
from .._caps import console
from .._launch.advice import for_command_line
from ..errors import GpuSessionError, InvalidRequestError
from .examples import EXAMPLES, FIRST_STEPS
from .output import discard_output, fail_writes_if_closed
from .parser import Parser, suggest

_COMMANDS = {
    "run": "claim, pin and cap a command",
    "submit": "queue commands, which run even after you have logged out",
    "edit": "reorder, hold or resize jobs that have not started",
    "retry": "queue jobs again, such as those that have failed",
    "logs": "print what submitted jobs have written",
    "wait": "wait until jobs have ended",
    "cancel": "end jobs, or take them out of the queue",
    "park": "move a job's GPU memory to the host's, and stop it until `resume`",
    "resume": "bring a parked job back, ahead of all waiters",
    "history": "list your jobs and sessions, and how each one ended",
    "status": "show the GPUs, their leases and who waits",
    "monitor": "record who uses the GPUs, for `usage` and for Prometheus",
    "usage": "report the GPU-hours of each user and each GPU",
    "doctor": "examine the machine and an environment",
    "explain": "name the likely cause of a GPU error in a log",
    "spark-discover": "print the GPUs as Spark's resource JSON",
    "completion": "print the script that makes Tab complete these commands",
}


def build_parser(configured: Collection[str] = _COMMANDS) -> tuple[Parser, dict[str, Parser]]:
    """Returns the main parser and that of each command. Only the *configured* are imported."""
    description = "Share NVIDIA GPUs, with no daemon."
    parser = Parser(prog="gpusession", description=description, examples=FIRST_STEPS)
    parser.add_argument("--version", action="version", version=__version__)
    add = parser.add_subparsers(dest="name", metavar="COMMAND", required=True).add_parser
    commands = {}
    for name, summary in _COMMANDS.items():
        examples = EXAMPLES.get(name, ())
        commands[name] = add(
            name, help=summary, description=summary, examples=examples, allow_abbrev=False
        )
        if name in configured:
            _module(name).configure(commands[name])
    return parser, commands


def _module(name: str) -> ModuleType:
    return importlib.import_module(f".{name.replace('-', '_')}", __name__)


def _refuse_or_help(parser: Parser, arguments: Sequence[str]) -> NoReturn:
    """Deals with arguments that do not begin with a command."""
    if arguments and not arguments[0].startswith("-"):
        advice = suggest(arguments[0], _COMMANDS) or "See `gpusession --help`."
        raise InvalidRequestError(f"There is no command {arguments[0]!r}.", fix=advice)
    if arguments and not any(flag.startswith(arguments[0]) for flag in parser.flags):
        parser.refuse_option(arguments[0], otherwise="Put the command before its options.")
    parser.parse_known_args(arguments)  # For --help and --version, this exits.
    parser.error("the command must come first")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser, commands = build_parser(arguments[:1])
    module = None
    try:
        if not arguments or arguments[0] not in commands:
            _refuse_or_help(parser, arguments)
        name = arguments[0]
        module = _module(name)
        options = commands[name].parse(arguments[1:])
        if name != "run":  # Its command is to find the descriptors as they are.
            fail_writes_if_closed()
        code: int = module.execute(options)
        if sys.stdout:
            sys.stdout.flush()
        return code
    except GpuSessionError as error:
        console.say(for_command_line(error))
        return getattr(error, "code", getattr(module, "FAILURE", 2))
    except BrokenPipeError:  # As in `gpusession status | head`.
        discard_output()
        return 141
    except OSError as error:
        is_output = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF, errno.EIO)
        if is_output and error.filename is None and sys.stdout:
            console.say(f"the output could not be written: {error.strerror}.")
            discard_output()
        else:
            console.say(f"{error}.")
        return getattr(module, "FAILURE", 2)
    except KeyboardInterrupt:
        from .._os.native import system

        return system.exit_as(system.INTERRUPTED)
