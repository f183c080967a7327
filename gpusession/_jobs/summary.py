"""The last line of a command: how it ended, what it used, and what to ask for next time."""

import math
import time

from .._claim.lease import HeldLease
from .._core.durations import show_duration
from .._core.sizes import GiB, MiB, allowance, show
from .._session import Session


def last_line(how: str, seconds: float, session: Session, lease: HeldLease, *, failed: bool) -> str:
    when = f"{time.strftime('%Y-%m-%d %H:%M:%S')}, after {show_duration(seconds)}"
    return f"the command {how} at {when}; {_memory(session, lease, failed=failed)}"


def _memory(session: Session, lease: HeldLease, *, failed: bool) -> str:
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
