"""``gpusession run``: a lease for a command that knows nothing of gpusession."""

import argparse
import warnings

from .._caps import console
from .._core.request import parse_request
from .._jobs import command, command_checks
from .._os.native import system
from ..errors import InvalidRequestError

FAILURE = command.FAILURE


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpusession run [options] -- COMMAND [ARGUMENT ...]"
    add = parser.add_argument
    add("--mem", help="a share (0.3, 30%%) or size (8G) of each GPU; default: the whole GPU")
    add("--count", type=int, default=1, metavar="N", help="how many GPUs")
    add("--devices", help="indices or UUIDs to choose from, such as 2,0")
    add("--timeout", metavar="TIME", help="how long to wait, such as 90s or 2h; default: for ever")
    add("--label", help="what others see; default: the command")
    add("--mps", action="store_true", help="run under NVIDIA MPS, with a hard limit")
    add(
        "--strict",
        action="store_true",
        help="end the command if it exceeds its budget or leaves its GPU",
    )
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def execute(options: argparse.Namespace) -> int:
    words = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not words:
        raise InvalidRequestError("No command was given.", fix="Put one after `--`.")
    warnings.showwarning = lambda message, *_, **__: console.write(f"{message}\n")
    request = parse_request(
        options.mem,
        count=options.count,
        devices=options.devices,
        timeout=options.timeout,
        label=options.label or command_checks.label(words),
        mps=options.mps,
    )
    return system.exit_as(command.run(request, words, strict=options.strict))
