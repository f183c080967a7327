"""``gpusession run``: a lease for a command that knows nothing of gpusession."""

import argparse
import warnings

from .._caps import console
from .._commands.run import run
from .._core import lifecycle
from .._launch.spec import parse_spec
from .._os.files import current_folder
from .._os.native import system
from ..errors import InvalidRequestError
from .options import add_job_options, command_argv, new_job_options

FAILURE = lifecycle.FAILURE


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpusession run [options] -- COMMAND [ARGUMENT ...]"
    add_job_options(parser)


def execute(options: argparse.Namespace) -> int:
    if not (argv := command_argv(options)):
        raise InvalidRequestError("No command was given.", fix="Put one after `--`.")
    warnings.showwarning = lambda message, *_, **__: console.write(f"{message}\n")
    return system.exit_as(run(parse_spec(argv, new_job_options(options), current_folder())))
