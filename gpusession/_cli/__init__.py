"""The ``gpusession`` command. Each subcommand is a module with `configure` and `execute`."""

import argparse
import errno
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from .._caps import console
from ..errors import GpuSessionError, InvalidRequestError
from .output import discard_output, fail_writes_if_closed

_COMMANDS = {
    "run": "claim, pin and cap a command",
    "submit": "queue commands, which run even after you have logged out",
    "logs": "print what a submitted job has written",
    "wait": "wait until jobs have ended",
    "cancel": "end jobs, or take them out of the queue",
    "park": "move a job's GPU memory to the host's, and stop it until `resume`",
    "resume": "bring a parked job back, ahead of all waiters",
    "history": "list your jobs and sessions, and how each one ended",
    "status": "show the GPUs, their leases and who waits",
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
        if options.name != "run":  # Its command is to find the descriptors as they are.
            fail_writes_if_closed()
        code: int = module.execute(options)
        if sys.stdout:
            sys.stdout.flush()
        return code
    except GpuSessionError as error:
        console.say(str(error))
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
