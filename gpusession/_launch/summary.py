"""What a command has used, and what to ask for next time."""

import math

from .._claim.endings import figures_of
from .._claim.grant import Grant
from .._core.sizes import GiB, allowance, show
from .._core.sizing import Run, size_after
from .._session import Session


def describe_use(session: Session, grant: Grant, *, failed: bool, out_of_memory: bool) -> str:
    """Returns the end of a command's last line."""
    assert grant.lease is not None
    usage, budget, lease = session.usage(), session.memory or 0, grant.lease
    need = figures_of(lease).peak
    gpus = f"GPU {','.join(str(gpu.index) for gpu in session.gpus)}"
    if lease.watchdog.strayed_to is not None:
        gpus += f" (it strayed to GPU {lease.watchdog.strayed_to})"
    if need is None:
        peak = f"peak memory unknown on {gpus}: {usage.note or 'NVML did not attribute it'}"
    elif need == 0:
        peak = f"no use of {gpus} was seen"
    else:
        peak = f"peak {show(need)} of {show(budget)} on {gpus}"
    most = min(reading.capacity for reading in lease.readings)
    held = usage.peak or need or 0
    over = ", over the budget" if held > budget else ""
    if grant.claim.request.auto:
        return peak + over
    # One large allocation was refused. If it was the first, the job may have ended unseen.
    if out_of_memory and held <= budget - allowance(budget):
        if budget > most - 2 * GiB:
            return f"{peak}, but it ran out of memory with all that the card has"
        return f"{peak}, but it ran out of memory; {_advice(1.5 * budget, most)}"
    if not need:
        return peak
    if failed and budget - allowance(budget) < held <= budget:
        if budget > most - 2 * GiB:
            return f"{peak}, which is all that the card has"
        return f"{peak}, at the cap; if it ran out of memory, {_advice(1.5 * budget, most)}"
    enough = size_after(Run("done", budget, need, lease.meter.need(with_caches=True)))
    return f"{peak}{over}; next time {_advice(enough, most)}"


def _advice(nbytes: float, most: int) -> str:
    gibibytes = math.ceil(2 * nbytes / GiB) / 2
    if gibibytes * GiB > most - GiB:
        return "ask for --mem all"
    return f"ask for --mem {gibibytes:g}G"
