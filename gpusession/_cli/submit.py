"""``gpusession submit``."""

import argparse

from .._core.request import parse_count
from .._history.store import Store
from .._jobs import jobs_file, submitting
from .._jobs.control import this_queue
from .._jobs.submitting import Command, Order
from ..errors import InvalidRequestError
from .options import add_job_options, command_words, job_options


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
    words = command_words(options)
    if [bool(words), options.file is not None, options.again is not None].count(True) != 1:
        raise InvalidRequestError(
            "Give exactly one of a command after `--`, --file and --again.",
            fix="See `gpusession submit --help`.",
        )
    most = options.max_running
    order = Order(
        options.after or (),
        options.next,
        None if most is None else parse_count("--max-running", most),
    )
    if options.again is not None:
        ids = submitting.again(Store(), options.again, job_options(options), order)
    else:
        shell = jobs_file.shell()
        lines = () if words else jobs_file.read_commands(options.file)
        commands = [Command.of_line(line, shell) for line in lines] or [Command.of_words(words)]
        ids = submitting.submit(Store(), commands, job_options(options), order)
    print(*ids, sep="\n")
    return 0
