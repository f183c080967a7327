"""``gpusession submit``."""

import argparse

from .._core.choice import parse_choice
from .._queue import grid, jobs_file, retrying, submitting
from .._queue.control import choose, this_queue
from .._queue.submitting import Command, Draft
from .._store.database import Database, Store
from ..errors import InvalidRequestError
from .batches import add_scheduling, print_commands, print_ids, scheduling_of
from .options import add_job_options, command_argv, job_options, new_job_options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpusession submit [options] (-- COMMAND ... | --file F | --again ID)"
    add = parser.add_argument
    add("--file", metavar="F", help="a file with a shell command on each line; - is standard input")
    add(
        "--grid",
        action="append",
        metavar="NAME=VALUES",
        help="a job for each value, such as lr=0.1,0.01 or seed=1..5, which replaces {NAME}",
    )
    add("--again", action="append", metavar="ID", help="repeat a job, with any options given here")
    add(
        "--after", type=int, action="append", metavar="ID", help="start once this job has succeeded"
    )
    add_scheduling(parser)
    add_job_options(parser)


def execute(options: argparse.Namespace) -> int:
    this_queue()  # Where there can be no queue, that is the first thing to say.
    argv = command_argv(options)
    if [bool(argv), options.file is not None, options.again is not None].count(True) != 1:
        raise InvalidRequestError(
            "Give exactly one of a command after `--`, --file and --again.",
            fix="See `gpusession submit --help`.",
        )
    if options.grid and not argv:
        raise InvalidRequestError(
            "--grid needs a command after `--`, so that no value passes through a shell."
        )
    store, scheduling = Store(), scheduling_of(options)
    if options.again is not None:
        drafts = store.read(lambda db: _repeated(db, options))
    else:
        commands = _commands(options, argv)
        drafts = submitting.drafts_of(commands, new_job_options(options), options.after or ())
    if options.dry_run:
        submitting.check(drafts)
        print_commands(drafts)
    else:
        print_ids(submitting.submit(store, drafts, scheduling))
    return 0


def _repeated(db: Database, options: argparse.Namespace) -> list[Draft]:
    choice = parse_choice(options.again)
    originals = retrying.with_commands(choose(db, choice), choice)
    return retrying.drafts_of(db, originals, job_options(options), options.after or ())


def _commands(options: argparse.Namespace, argv: list[str]) -> list[Command]:
    if options.grid:
        points = grid.expand(options.grid, argv, options.label)
        return [Command.of_arguments(*point) for point in points]
    if argv:
        return [Command.of_arguments(argv, options.label)]
    shell, lines = jobs_file.shell(), jobs_file.read_commands(options.file)
    return [Command.of_line(line, shell, options.label) for line in lines]
