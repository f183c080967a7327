"""``gpusession run``: a lease for a command that knows nothing of gpusession."""

import argparse
import warnings

from .._caps import console
from .._jobs import command, spec
from .._os.native import system
from ..errors import InvalidRequestError
from .options import add_job_options, command_words, job_options

FAILURE = spec.FAILURE


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpusession run [options] -- COMMAND [ARGUMENT ...]"
    add_job_options(parser)


def execute(options: argparse.Namespace) -> int:
    if not (words := command_words(options)):
        raise InvalidRequestError("No command was given.", fix="Put one after `--`.")
    warnings.showwarning = lambda message, *_, **__: console.write(f"{message}\n")
    return system.exit_as(command.run(spec.parse_spec(words, job_options(options))))
