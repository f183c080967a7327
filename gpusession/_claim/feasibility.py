"""No waiting for what can never come."""

import time
from collections.abc import Sequence

from .. import _schedulers
from .._core import placement, queue, reasons
from .._core.model import Holder, Waiter, Want
from .._core.queue import Verdict
from .._core.request import describe
from .._gpu.machine import Machine
from ..errors import GpuSessionError, InvalidRequestError, NoGpuError, Reason


class Feasibility:
    """Tells a request that has to wait from one that can never be granted."""

    def __init__(self, machine: Machine, want: Want, passed_over: Sequence[Reason]) -> None:
        self._machine, self._want, self._passed_over = machine, want, passed_over
        self._request = describe(want.awaited, want.count)
        self._hopeless_since: float | None = None
        self._possible_at: float | None = None

    def check_now(self, holder: Holder) -> None:
        """Look at the machine once, and raise if this holder's request can never be granted."""
        snapshot, _ = self._machine.glance(self._want.gpus)
        alone = snapshot._replace(waiters=(Waiter("", holder, self._want, 0, 0),))
        verdict = queue.decide(alone, self._machine.gpus.distance)[""]
        self.check(verdict)
        self.check_limit(verdict, is_new=True)

    def check_limit(self, verdict: Verdict, *, is_new: bool) -> None:
        """Raise if the user's limit leaves the request no hope.

        One that was accepted before the limit was lowered waits, unless it waits for itself.
        """
        if not verdict.barred:
            return
        from .._core.house_rules import ABOVE_LIMIT, BEHIND_OWN_LEASE

        causes = {BEHIND_OWN_LEASE, ABOVE_LIMIT} if is_new else {BEHIND_OWN_LEASE}
        refusing = {uuid: fit for uuid, fit in verdict.fits.items() if fit.cause in causes}
        hopeful = [f for f in verdict.fits.values() if f.cause not in (*causes, *placement.FINAL)]
        if refusing and len(hopeful) < self._want.count:
            # Only a job that can be parked is outside the limit.
            may_borrow = self._want.count == 1 and not (self._want.low or self._want.replaces)
            or_low = ", or start it as a job of low priority" if may_borrow else ""
            raise NoGpuError(
                f"Your limit on this machine leaves no room for {self._request}.",
                reasons.explain(verdict.rooms, refusing, self._want),
                f"Ask for less{or_low}. `gpusession status` shows the house rules.",
            )

    def check(self, verdict: Verdict) -> None:
        """Raise once no amount of waiting could help. It is called with each refusal in turn."""
        want = self._want
        final = {uuid: fit for uuid, fit in verdict.fits.items() if fit.cause in placement.FINAL}
        inside = any(room.within for room in verdict.rooms.values())
        impossible = len(verdict.fits) - len(final) < want.count
        if inside and (impossible or self._parent_is_in_the_way(verdict)):
            raise NoGpuError(
                f"The lease that this process inherited cannot give {self._request}.",
                reasons.explain(verdict.rooms, verdict.fits, want),
                "A child gets a part of its parent's lease: ask for less, or give the parent more.",
            )
        if not impossible and self._owner_is_in_the_way(verdict):
            raise NoGpuError(
                f"The caller's own session leaves no room for {self._request}, so the tasks would "
                "wait for ever.",
                reasons.explain(verdict.rooms, verdict.fits, want),
                "Release or shrink that session first, or ask for less.",
            )
        if not impossible:
            self._possible_at = time.monotonic()
            return
        # Hours in line are not lost to one failed query, or to a display that has grown.
        if self._possible_at and len(verdict.fits) >= want.count:
            return
        if self._possible_at and time.monotonic() - self._possible_at < 3:
            return
        why = [*self._passed_over, *reasons.explain(verdict.rooms, final, want)]
        silent = [
            c for c in self._machine.cards if c.uuid in want.gpus and c.uuid not in verdict.fits
        ]
        why += [reasons.passed_over(card, "fault", "it does not answer NVML") for card in silent]
        if final and all(fit.cause == "share_too_small" for fit in final.values()):
            if limit := next((x for x in want.limits if x.size == want.size), None):
                problem = "The CUDA context alone would fill this job's part of the GPU: "
                raise NoGpuError(f"{problem}{limit}.", why)
            problem = f"mem={want.size.share!r} is a budget that the CUDA context alone would fill."
            raise InvalidRequestError(problem, why, "Ask for a larger share.")
        if any(fit.cause == "over_limit" for fit in final.values()):
            problem = f"{self._request} is more than this job has been given."
            raise NoGpuError(problem[0].upper() + problem[1:], why, "Ask for less memory.")
        raise never(self._request, why, "too few of its GPUs could ever hold it", self._machine)

    def _owner_is_in_the_way(self, verdict: Verdict) -> bool:
        want = self._want
        if want.owner in (None, want.replaces):
            return False
        fitting = 0
        for room in verdict.rooms.values():
            alone = room.with_tenants(t for t in room.tenants if t.lease.id == want.owner)
            alone = alone._replace(outsiders=room.display, busy=False, unsettled=0)
            if not placement.fit(alone, want).cause:
                fitting += 1
        return fitting < want.count

    def _parent_is_in_the_way(self, verdict: Verdict) -> bool:
        """Whether the parent's own use has kept this sub-lease out for over a second.

        The parent is most likely waiting for us. But what looks like its use may be that of a
        sibling which has just died, so one look is not enough.
        """
        now = time.monotonic()
        blocked = verdict.hopeless and all(
            t.lease.id == self._want.replaces for r in verdict.rooms.values() for t in r.tenants
        )
        self._hopeless_since = (self._hopeless_since or now) if blocked else None
        return self._hopeless_since is not None and now - self._hopeless_since > 1


def never(request: str, why: Sequence[Reason], gist: str, machine: Machine) -> GpuSessionError:
    """Make the error for a request that can never be granted, with the fix for its reasons."""
    causes = {reason.cause for reason in why}
    if "too_small" in causes:
        fix = "Ask for less memory."
    elif "hidden" in causes and not _schedulers.device_manager().manages_devices:
        fix = "gpusession only narrows CUDA_VISIBLE_DEVICES: widen it, if the GPUs are yours."
    elif "model" in causes:
        fix = "Allow more GPUs in `model` or `devices`."
    elif causes & {"fault", "prohibited"}:
        fix = "Ask whoever runs this machine to look at `nvidia-smi`."
    else:
        fix = "Ask for fewer GPUs, or allow more in `devices`."
    kind = "simulated machine" if machine.simulated else "machine"
    return NoGpuError(f"This {kind} can never give {request}: {gist}.", why, fix)
