"""The rule behind ``mem="auto"``: what a job needed, and what it should ask for next time."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from .sizes import LEAST_BUDGET, MiB, show

#: How many successful runs count as recent: with the very same arguments, and with any.
RECENT_SAME, RECENT_ANY = 3, 6
#: What a context is taken to hold at least, and where NVML does not tell.
_LEAST_CONTEXT, _UNKNOWN_CONTEXT = 384 * MiB, 768 * MiB

Outcome = Literal["done", "out_of_memory", "other"]
#: What each of a job's processes held at one moment, by GPU and PID.
Sample = Mapping[tuple[str, int], int]


class Run(NamedTuple):
    """How one earlier run of a job ended, with its budget and peak in bytes."""

    outcome: Outcome
    budget: int
    peak: int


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


UNKNOWN = Estimate(0, True, "it has no successful run on record")


def peak_of(samples: Sequence[Sample], marks: Sequence[HighWater]) -> int:
    """Work out the most that a job needed on one GPU.

    NVML's samples alone miss spikes, and count what was only cached.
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
    """Add room for fragmentation, and for a cap that leaves out more than the context takes."""
    step = 32 * MiB
    return max(LEAST_BUDGET, -(-(peak * 115 // 100 + 512 * MiB) // step) * step)


def estimate(same: Sequence[Run], every: Sequence[Run]) -> Estimate:
    """Choose a size from the runs with the *same* arguments, and from *every* run of the job.

    Both lists have the newest run first.
    """
    found = _from_runs(same, RECENT_SAME, " with these arguments")
    if not found.whole:
        return found
    wider = _from_runs(every, RECENT_ANY, "")
    return found._replace(whole=wider.whole) if found.nbytes > wider.nbytes else wider


def after_out_of_memory(budget: int, known: Estimate) -> Estimate:
    """Choose the size of a retry: twice the *budget* that failed, or more if that is *known*."""
    doubled = Estimate(2 * budget, known.whole, f"it ran out of memory with {show(budget)}")
    return known if known.nbytes > doubled.nbytes else doubled


def _from_runs(runs: Sequence[Run], recent: int, which: str) -> Estimate:
    asks: list[tuple[int, str]] = []
    peaks: list[int] = []
    for run in runs:
        ran_out = f"a run{which} ran out of memory with {show(run.budget)}"
        if run.outcome == "out_of_memory" and not peaks:
            asks.append((2 * run.budget, ran_out))
        elif run.outcome == "out_of_memory" and _would_fail_again(run, peaks, recent):
            asks.append((with_margin(run.budget), ran_out))
        if len(peaks) < recent and run.peak:
            why = f"its recent runs{which} needed up to {show(run.peak)}"
            asks.append((with_margin(run.peak), why))
        if run.outcome == "done" and run.peak:
            peaks.append(run.peak)
    nbytes, why = max(asks, default=(0, ""))
    return Estimate(nbytes, not peaks, why if peaks or "ran out" in why else UNKNOWN.why)


def _would_fail_again(failed: Run, later_peaks: Sequence[int], recent: int) -> bool:
    """Whether a run's budget is still too small, although later peaks would fit into it.

    A fragmented pool runs out in this way at every run. The sign is that the next success needed
    about as much, and that the need has not fallen since.
    """
    following = later_peaks[-1]
    alike = following >= max(0.95 * failed.peak, failed.budget / 2)
    return alike and max(later_peaks[:recent]) >= 0.9 * following
