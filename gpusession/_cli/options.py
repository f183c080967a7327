"""The options that `run` and `submit` share."""

import argparse
from typing import Any

from .._launch.spec import OPTIONS


def add_job_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    sizes = "a share (0.3, 30%%), a size (8G), auto, or auto from a size up (8G+)"
    add("--mem", help=f"{sizes}; default: the whole GPU")
    add("--count", type=int, metavar="N", help="how many GPUs; default: 1")
    add("--devices", help="indices or UUIDs to choose from, such as 2,0")
    add("--model", metavar="NAME", help="part of a GPU's name, or several, such as H100,A100")
    add("--timeout", metavar="TIME", help="how long to wait, such as 90s or 2h; default: for ever")
    add("--max-time", metavar="TIME", help="end the command once it has run for this long")
    add(
        "--priority",
        choices=["normal", "low"],
        help="low waits behind normal requests, and is parked for them",
    )
    add("--label", help="what others see; default: the command")
    flag: dict[str, Any] = {"action": "store_const", "const": True}
    add("--mps", **flag, help="run under NVIDIA MPS, with a hard limit")
    add("--strict", **flag, help="end the command if it exceeds its budget or leaves its GPU")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def job_options(parsed: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(parsed, name) for name in OPTIONS if getattr(parsed, name) is not None}


def command_argv(parsed: argparse.Namespace) -> list[str]:
    argv: list[str] = parsed.command
    return argv[1:] if argv[:1] == ["--"] else argv
