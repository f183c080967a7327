"""A command under a lease: claim, start, watch, and say what it used."""

import errno
import math
import os
import shutil
import sys
import time
from contextlib import closing, suppress

from .._caps import console
from .._claim.caller import Caller
from .._claim.lease import HeldLease
from .._claim.process import PROCESS
from .._core.durations import show_duration
from .._core.request import Request
from .._core.sizes import GiB, MiB, allowance, show
from .._session import Session, open_session
from ..errors import GpuSessionError, InvalidRequestError
from . import command_checks
from .child import Child, ending

if sys.platform == "win32":
    from .._os.windows.foreground import Foreground
else:
    from .._os.posix.foreground import Foreground

FAILURE, _CANNOT_RUN, _NOT_FOUND = 125, 126, 127


def run(request: Request, words: list[str], *, strict: bool) -> int:
    """Gives the command's exit code, which is negative for a signal."""
    if shutil.which(words[0]) is None:  # Known before a wait of hours, not after it.
        there = os.path.dirname(words[0]) and os.path.exists(words[0])
        problem = "not executable" if there else "command not found"
        console.say(f"{words[0]}: {problem}.{command_checks.hint(words[0])}")
        return _CANNOT_RUN if there else _NOT_FOUND
    if (loses := command_checks.hides_our_path(words)) and not request.mps:
        console.say(f"`{loses}` drops PYTHONPATH, so PyTorch and TensorFlow will not be capped.")

    session = open_session(request._replace(builds=command_checks.builds_of(words)), Caller())
    lease = PROCESS.state.lease
    assert lease is not None
    if strict and not session.simulated and (usage := session.usage()).current is None:
        session.release()
        fix = "Use --mps, or neither." if sys.platform == "linux" else "Leave it out."
        raise InvalidRequestError(f"--strict cannot work: {usage.note}.", fix=fix)
    keep_open = [*lease.descriptors, *PROCESS.pin.descriptors]
    try:
        foreground = Foreground(words, keep_open)
    except OSError as error:
        session.release()
        console.say(f"{words[0]}: {error.strerror}.")
        return _NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_RUN
    with closing(foreground):
        # Our copies would hide it from the other end of a pipe when the command closes its own.
        null = os.open(os.devnull, os.O_RDWR)
        for fd in {0, 1}.difference(keep_open):
            os.dup2(null, fd)
        with suppress(GpuSessionError):  # Our own PID serves for as long as we live.
            lease.hand_to(foreground.process.pid)
        start = time.monotonic()
        code = _watch(Child(foreground.process), lease, strict=strict)
        lease.end_with_process()
        how = ending(code) if code else "finished"
        when = f"{time.strftime('at %Y-%m-%d %H:%M:%S')}, after "
        when += show_duration(time.monotonic() - start)
        console.say(f"the command {how} {when}; {_summary(session, lease, failed=code != 0)}")
    return code


def _watch(child: Child, lease: HeldLease, *, strict: bool) -> int:
    start = time.monotonic()
    # A short job must not slip between two samples, and a long one must not pay for many.
    while (code := child.wait(min(0.02 + (time.monotonic() - start) / 50, 1))) is None:
        with suppress(GpuSessionError):
            lease.meter.read(lease.record)
            if time.monotonic() < start + 10:  # After that, the upkeep's look is enough.
                lease.watchdog.look(lease.record)
        if strict and (breach := lease.meter.overrun or lease.watchdog.strayed):
            console.say(f"{breach} Ending it, as --strict asks.")
            child.kill(grace=10)
            return child.wait(None) or FAILURE  # It did not finish, however politely it left.
    return code


def _summary(session: Session, lease: HeldLease, *, failed: bool) -> str:
    usage, budget = session.usage(), session.memory or 0
    gpus = f"GPU {','.join(str(gpu.index) for gpu in session.gpus)}"
    if lease.watchdog.strayed_to is not None:
        gpus += f" (it strayed to GPU {lease.watchdog.strayed_to})"
    if usage.peak is None:
        return f"peak memory unknown on {gpus}: {usage.note or 'NVML did not attribute it'}"
    if usage.peak == 0:
        return f"no use of {gpus} was seen"
    most = min(reading.capacity for reading in lease.readings)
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
