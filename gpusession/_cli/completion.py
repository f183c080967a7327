"""``gpusession completion``."""

import argparse

import shtab

from . import build_parser

#: The arguments that name a file, by their names in the parser. So does a command's first word.
_FILES = ("file", "files", "python", "html", "prometheus", "command")
#: With no action at all for an argument, zsh would list the options but not insert one.
_NOTHING = {"bash": "true", "zsh": "()"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh"])


def execute(options: argparse.Namespace) -> int:
    parser, commands = build_parser()
    for command in commands.values():
        for action in command.arguments:
            if action.dest in _FILES:
                action.complete = shtab.FILE  # type: ignore[attr-defined]
                if action.help == argparse.SUPPRESS:  # shtab would leave it out.
                    action.help = action.dest
            elif action.dest == "jobs":
                action.complete = _NOTHING  # type: ignore[attr-defined]
    print(shtab.complete(parser, options.shell))
    return 0
