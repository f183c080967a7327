"""``gpusession submit``."""

import argparse

from .._caps import console
from .._core.request import parse_count
from .._queue import jobs_file, submitting
from .._queue.control import this_queue
from .._queue.submitting import Command, Scheduling
from .._store.database import Store
from ..errors import InvalidRequestError
from .options import add_job_options, command_argv, job_options
from .output import discard_output

#: The largest number that the store can hold.
_MOST_RUNNING = 2**63 - 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpusession submit [options] (-- COMMAND [ARGUMENT ...] | --file F | --again ID)"
    add = parser.add_argument
    add("--file", metavar="F", help="a file with a shell command on each line; - is standard input")
    add("--again", type=int, metavar="ID", help="repeat this job, with any options given here")
    add(
        "--after", type=int, action="append", metavar="ID", help="start once this job has succeeded"
    )
    add("--next", action="store_true", help="go ahead of your other jobs")
    add("--max-running", type=int, metavar="N", help="run at most N of these jobs at one time")
    add_job_options(parser)


def execute(options: argparse.Namespace) -> int:
    this_queue()  # Where there can be no queue, that is the first thing to say.
    argv = command_argv(options)
    if [bool(argv), options.file is not None, options.again is not None].count(True) != 1:
        raise InvalidRequestError(
            "Give exactly one of a command after `--`, --file and --again.",
            fix="See `gpusession submit --help`.",
        )
    scheduling = Scheduling(options.after or (), options.next, _max_running(options.max_running))
    if options.again is not None:
        ids = submitting.again(Store(), options.again, job_options(options), scheduling)
    else:
        commands = [Command.of_arguments(argv)] if argv else _commands_in(options.file)
        ids = submitting.submit(Store(), commands, job_options(options), scheduling)
    try:
        print(*ids, sep="\n", flush=True)
    except OSError:  # The exit code must not suggest that they are still to be submitted.
        console.say(f"the jobs from {ids[0]} on are queued, but their ids could not be printed.")
        discard_output()
    return 0


def _max_running(given: int | None) -> int | None:
    if given is None:
        return None
    if given > _MOST_RUNNING:
        raise InvalidRequestError(
            f"--max-running is too large: {given}.", fix="Leave it out for no limit."
        )
    return parse_count("--max-running", given)


def _commands_in(path: str) -> list[Command]:
    shell = jobs_file.shell()
    return [Command.of_line(line, shell) for line in jobs_file.read_commands(path)]
