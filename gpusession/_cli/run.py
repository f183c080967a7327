"""``gpusession run``: a lease for a command that knows nothing of gpusession."""

from __future__ import annotations

import argparse
import errno
import math
import os
import shutil
import time
import warnings
from contextlib import suppress

from .._adapters import ADAPTERS
from .._core.request import parse_request
from .._core.sizes import GiB, MiB, allowance, show
from .._host import console, mps
from .._host.command import Command
from .._host.native import system
from .._session import Session, open_session
from ..errors import GpuSessionError, InvalidRequestError
from . import _foresight

FAILURE = 125
_CANNOT_RUN, _NOT_FOUND = 126, 127


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpusession run [options] -- COMMAND [ARGUMENT ...]"
    add = parser.add_argument
    add("--mem", help="a share (0.3, 30%%) or size (8G) of each GPU; default: the whole GPU")
    add("--count", type=int, default=1, metavar="N", help="how many GPUs")
    add("--devices", help="indices or UUIDs to choose from, such as 2,0")
    add("--timeout", type=float, metavar="SECONDS", help="how long to wait; default: for ever")
    add("--label", help="what others see; default: the command")
    add("--mps", action="store_true", help="run under NVIDIA MPS, with a hard limit")
    add("--strict", action="store_true", help="end the command if it exceeds its budget")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def execute(options: argparse.Namespace) -> int:
    words = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not words:
        raise InvalidRequestError("No command was given.", fix="Put one after `--`.")
    if shutil.which(words[0]) is None:  # Known before a wait of hours, not after it.
        there = os.path.dirname(words[0]) and os.path.exists(words[0])
        problem = "not executable" if there else "command not found"
        console.say(f"{words[0]}: {problem}.{_foresight.hint(words[0])}")
        return _CANNOT_RUN if there else _NOT_FOUND

    warnings.showwarning = lambda message, *_, **__: console.write(f"{message}\n")
    if loses := _foresight.hides_our_path(words):
        console.say(f"`{loses}` drops PYTHONPATH, so PyTorch and TensorFlow will not be capped.")
    request = parse_request(
        options.mem,
        frameworks=ADAPTERS,
        count=options.count,
        devices=options.devices,
        timeout=options.timeout,
        label=options.label or _foresight.label(words),
        mps=options.mps,
    )
    session = open_session(request._replace(builds=_foresight.builds_of(words)))
    tenure = session._tenure
    assert tenure is not None
    assert tenure.entry is not None
    if options.strict and not session.simulated and session.usage().current is None:
        note = session.usage().note
        session.release()
        fix = "Use --mps, or neither." if mps.EXISTS else "Leave it out."
        raise InvalidRequestError(f"--strict cannot work: {note}.", fix=fix)
    try:
        command = Command(words, keep_open=[*tenure.entry.descriptors, *mps.descriptors()])
    except OSError as error:
        session.release()
        console.say(f"{words[0]}: {error.strerror}.")
        return _NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_RUN
    with command:
        with suppress(GpuSessionError):  # Our own PID serves for as long as we live.
            tenure.hand_to(command.pid)
        code = _watch(command, session, strict=options.strict)
        tenure.end_with_process()
        console.say(_summary(session, failed=code != 0))
    return system.exit_as(code)


def _watch(command: Command, session: Session, *, strict: bool) -> int:
    start = time.monotonic()
    while True:
        # A short job must not slip between two samples, and a long one must not pay for many.
        code = command.wait(min(0.02 + (time.monotonic() - start) / 50, 1))
        if code is not None:
            return code
        with suppress(GpuSessionError):
            session.usage()
        if strict and session._tenure and session._tenure.overrun:
            console.say(f"{session._tenure.overrun} Ending it, as --strict asks.")
            return command.end() or FAILURE  # It did not finish, however politely it left.


def _summary(session: Session, *, failed: bool) -> str:
    usage, budget = session.usage(), session.memory or 0
    gpus = f"GPU {','.join(str(gpu.index) for gpu in session.gpus)}"
    if usage.peak is None:
        return f"peak memory unknown on {gpus}: {usage.note or 'NVML did not attribute it'}"
    if usage.peak == 0:
        return f"no use of {gpus} was seen"
    assert session._tenure is not None
    most = min(reading.capacity for reading in session._tenure.readings)
    peak = f"peak {show(usage.peak)} of {show(budget)} on {gpus}"
    if failed and budget - allowance(budget) < usage.peak <= budget:
        if budget > most - 2 * GiB:
            return f"{peak}, which is all that the card has"
        return f"{peak}, at the cap; if it ran out of memory, {_advice(1.5 * budget, most)}"
    # The cap leaves out more than a bare context, and the next run will not be quite the same.
    over = ", over the budget" if usage.peak > budget else ""
    return f"{peak}{over}; next time {_advice(1.1 * usage.peak + 512 * MiB, most)}"


def _advice(nbytes: float, most: int) -> str:
    gibibytes = math.ceil(2 * nbytes / GiB) / 2
    if gibibytes * GiB > most - GiB:
        return "leave out --mem, for a whole GPU"
    return f"ask for --mem {gibibytes:g}G"
