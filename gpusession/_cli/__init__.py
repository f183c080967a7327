"""The ``gpusession`` command. Each subcommand is a module with `configure` and `execute`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from .._caps import console
from ..errors import GpuSessionError, InvalidRequestError

_COMMANDS = {
    "run": "claim, pin and cap a command",
    "submit": "queue commands, which run even after you have logged out",
    "logs": "print what a submitted job has written",
    "wait": "wait until jobs have ended",
    "cancel": "end jobs, or take them out of the queue",
    "park": "move a job's GPU memory to the host's, and stop it until `resume`",
    "resume": "bring a parked job back, ahead of all waiters",
    "history": "list your jobs and sessions, and how each one ended",
    "status": "show the GPUs, their leases and the queue",
    "doctor": "examine the machine and an environment",
    "explain": "name the likely cause of a GPU error in a log",
    "spark-discover": "print the GPUs as Spark's resource JSON",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidRequestError(f"{message}.", fix=f"See `{self.prog} --help`.")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _Parser(prog="gpusession", description="Share NVIDIA GPUs, with no daemon.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="name", metavar="COMMAND", required=True)
    module = None
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in arguments[:1]:  # Only what is used is imported.
            module = importlib.import_module(f".{name.replace('-', '_')}", __name__)
            module.configure(command)
    try:
        options = parser.parse_args(arguments)
        assert module is not None
        code: int = module.execute(options)
        sys.stdout and sys.stdout.flush()
        return code
    except GpuSessionError as error:
        console.say(str(error))
        return getattr(error, "code", getattr(module, "FAILURE", 2))
    except BrokenPipeError:  # As in `gpusession status | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except KeyboardInterrupt:
        from .._os.native import system

        return system.exit_as(system.INTERRUPTED)
