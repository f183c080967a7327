"""The rule behind ``mem="auto"``: what a job needed, and what it should ask for next time."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from .sizes import LEAST_BUDGET, GiB, MiB, show

#: How many successful runs count as recent: with the very same arguments, and with any.
RECENT_SAME, RECENT_ANY = 3, 6
#: What a context is taken to hold at least, and where NVML does not tell.
_LEAST_CONTEXT, _UNKNOWN_CONTEXT = 384 * MiB, 768 * MiB
#: Sizes are multiples of this.
_STEP = 32 * MiB

Outcome = Literal["done", "out_of_memory", "other"]
#: What each of a job's processes held at one moment, by GPU and PID.
Sample = Mapping[tuple[str, int], int]


class Run(NamedTuple):
    """How one earlier run of a job ended, with its budget and peak in bytes."""

    outcome: Outcome
    budget: int
    peak: int
    #: Its peak with what its allocators had only cached. None if that was not recorded.
    held: int | None = None
    #: The same for runs that had the same arguments.
    arguments: str = ""


class HighWater(NamedTuple):
    """The most that one process's frameworks have had in use on a GPU, and in their pools."""

    gpu: str
    pid: int
    used: int
    pool: int


class Estimate(NamedTuple):
    """The size that a job should ask for, and the reason in words."""

    nbytes: int
    #: Whether too little is known, so that it should have a whole GPU of at least `nbytes`.
    whole: bool
    why: str
    #: The least that is worth a try, where `nbytes` is not free.
    least: int = 0


UNKNOWN = Estimate(0, True, "it has no successful run on record")


def peak_of(samples: Sequence[Sample], marks: Sequence[HighWater]) -> int:
    """Work out the most that a job needed on one GPU.

    NVML's samples alone miss spikes, and count caches.
    """
    needs: dict[tuple[str, int], int] = {}
    for mark in marks:
        seen = max((s.get((mark.gpu, mark.pid), 0) for s in samples), default=0)
        context = max(_LEAST_CONTEXT, seen - mark.pool) if samples else _UNKNOWN_CONTEXT
        needs[mark.gpu, mark.pid] = max(needs.get((mark.gpu, mark.pid), 0), mark.used + context)
    # With no samples it is unknown whether its processes ran at the same time.
    totals: Counter[tuple[str, int]] = Counter()
    for n, sample in enumerate(samples or [needs]):
        for (gpu, pid), used in sample.items():
            totals[gpu, n] += min(used, needs.get((gpu, pid), used))
    return max([*totals.values(), *needs.values()], default=0)


def with_margin(peak: int) -> int:
    """Adds room for chance, and for a cap that leaves out more than the context takes."""
    return max(LEAST_BUDGET, _rounded_up(peak * 115 // 100 + 512 * MiB))


def size_after(run: Run) -> int:
    """Returns the budget in which a run like this one will fit.

    A pool is larger than what it holds, since its free pieces do not fit every request. With room
    for the same pool, the allocator takes the very same steps again. But a pool that no cap has
    checked may be mostly cache, so only so much of it is counted.
    """
    size = with_margin(run.peak)
    if run.held is None or run.held <= run.peak:
        return size
    same_pool = min(_rounded_up(run.held + 768 * MiB), run.budget)
    return max(size, min(same_pool, _rounded_up(run.peak * 145 // 100 + GiB - _STEP)))


def estimate(same: Sequence[Run], every: Sequence[Run], most: float = math.inf) -> Estimate:
    """Sizes a job from its runs with these very arguments, and from all its runs.

    Both are given with the newest first. *most* is the largest budget that it could have.
    """
    found = _from_runs(same, RECENT_SAME, " with these arguments")
    if not found.whole:
        return found
    too_large = {
        run.arguments
        for run in every
        if run.outcome == "out_of_memory" and run.budget >= 0.9 * most
    }
    telling = [run for run in every if run.outcome == "done" or run.arguments not in too_large]
    wider = _from_runs(telling, RECENT_ANY, "")
    larger = found if found.nbytes > wider.nbytes else wider
    # What other arguments have needed is only a guess, so it does not keep a retry waiting.
    return larger._replace(whole=wider.whole, least=found.least or wider.least)


def after_out_of_memory(budget: int, known: Estimate) -> Estimate:
    least = max(known.least, _a_quarter_more(budget))
    if known.nbytes > 2 * budget:
        return known._replace(least=least)
    return Estimate(2 * budget, known.whole, f"it ran out of memory with {show(budget)}", least)


def at_least(floor: int, known: Estimate) -> Estimate:
    """Applies a size such as ``"8G+"``, which takes the place of a whole GPU for a new job."""
    if known.nbytes <= floor:
        return Estimate(floor, False, f"it was to have at least {show(floor)}", floor)
    return known._replace(whole=False, least=max(floor, known.least))


def _from_runs(runs: Sequence[Run], recent: int, which: str) -> Estimate:
    asks: list[Estimate] = []
    peaks: list[int] = []
    for run in runs:
        if run.outcome == "out_of_memory":
            why = f"a run{which} ran out of memory with {show(run.budget)}"
            if not peaks:
                asks.append(Estimate(2 * run.budget, False, why, _a_quarter_more(run.budget)))
            elif _would_fail_again(run, peaks, recent):
                size = with_margin(run.budget)
                asks.append(Estimate(size, False, why, size))
        if len(peaks) < recent and run.peak:
            why, size = f"its recent runs{which} needed up to {show(run.peak)}", size_after(run)
            # It may have succeeded in all the room that there is beside a resident server.
            has_fitted = run.outcome == "done" and run.peak <= run.budget
            asks.append(Estimate(size, False, why, min(size, run.budget) if has_fitted else size))
        if run.outcome == "done" and run.peak:
            peaks.append(run.peak)
    if not asks:
        return UNKNOWN
    largest = max(asks)._replace(least=max(ask.least for ask in asks))
    if peaks:
        return largest
    has_run_out = any(run.outcome == "out_of_memory" for run in runs)
    return largest._replace(whole=True, why=largest.why if has_run_out else UNKNOWN.why)


def _a_quarter_more(budget: int) -> int:
    return _rounded_up(budget * 5 // 4)


def _rounded_up(nbytes: int) -> int:
    return -(-nbytes // _STEP) * _STEP


def _would_fail_again(failed: Run, later_peaks: Sequence[int], recent: int) -> bool:
    """Whether a run's budget is still too small, although later peaks would fit into it.

    A fragmented pool runs out in this way at every run. The sign is that the next success needed
    about as much, and that the need has not fallen since.
    """
    following = later_peaks[-1]
    alike = following >= max(0.95 * failed.peak, failed.budget / 2)
    return alike and max(later_peaks[:recent]) >= 0.9 * following
