"""What a live session has been given, and how that changes while it lasts."""

import math
import sys
import threading
from contextlib import suppress

from .._caps import console
from .._core.model import Want
from .._core.request import Request
from .._core.sizes import Size
from ..errors import GpuSessionError, IncompatibleError, NoGpuError
from . import guards, selecting
from .caller import Caller
from .exit_watch import ExitWatch
from .lease import HeldLease
from .nesting import Hold, Nesting, Use, use_at
from .resolving import Claim, all_there_is, check_size_is_known, on_assigned_gpus, scheduled
from .runtime import Runtime, budgets, mps_server
from .waiting import Wait


class Grant:
    """A session's claim and lease. On the CPU it has no lease.

    Its methods are called with the process's lock held.
    """

    def __init__(self, claim: Claim, lease: HeldLease | None, runtime: Runtime) -> None:
        self.claim, self.lease, self.runtime = claim, lease, runtime
        self.nesting = Nesting()
        #: The place of its own GPU among those that are visible, which is 0 but for a rank.
        self.place = claim.job.index(claim.own) if claim.own else 0
        #: Whether a call of `acquire` is being served, which will want the session afterwards.
        self.has_caller = False
        #: Whether this process puts the session into the history, rather than a launcher.
        self.is_recorded = False
        #: When it was asked for, and the error that has ended it, if one has.
        self.asked_at = 0.0
        self.error: BaseException | None = None
        self.is_ended_by_exit = False
        self.exit_watch: ExitWatch | None = None
        #: The size that ``mem="auto"`` has chosen, if it could have given more.
        self.chosen_short_of_most: Size | None = None
        #: An interactive Python keeps its latest error, and this one is older than the session.
        self.earlier_error = id(getattr(sys, "last_value", None))
        self._in_force: object = None
        self._told_of_threads = False

    @property
    def could_have_more(self) -> bool:
        """Whether a retry could get more. A job that has set its own size would set it again."""
        return self.claim.size == self.chosen_short_of_most

    def stop_exit_watch(self) -> None:
        if self.exit_watch:
            self.exit_watch.stop()
            self.exit_watch = None

    def put_in_force(self) -> bool:
        """Make the pin and the caps agree with the lease. Return False if they did already."""
        wanted = self.claim.request, self.lease and budgets(self.claim, self.lease)
        if self._in_force == wanted:
            return False
        self._in_force = None
        self.runtime.pin_and_cap(self.claim, self.lease)
        self.runtime.pin.note_changes()
        self._in_force = wanted
        return True

    def recover(self) -> None:
        """Catch up after an error or Ctrl-C that came between the ledger and the caps."""
        if self.put_in_force() and self.lease:
            self.claim = self.claim._replace(size=self.lease.record.size)
            self.lease.announce_size()

    def serve_again(self, asked: Request, timeout: float, caller: Caller) -> None:
        """Serve a further call of `acquire`. Each of its arguments is honoured or refused."""
        old, lease = self.claim.request, self.lease
        self._warn_of_threads(asked)
        request = old._replace(
            label=asked.label or old.label,
            growth=old.growth and asked.growth,
            mps=old.mps or asked.mps,
            backends=asked.backends if len(asked.backends) > 1 else old.backends or asked.backends,
        )
        size, use = asked.size or self.claim.size, use_at(caller.frame)
        if lease:
            with scheduled(lease.machine, asked) as assignment:
                wanted = on_assigned_gpus(asked, lease.machine, assignment)
                held = self.claim.job or lease.cards
                guards.same_gpus(lease.machine, wanted.count, wanted.devices, held)
                guards.same_model(asked.models, lease.cards)
                selecting.check_builds(asked, lease, self.runtime)
                try:
                    self.has_caller = True
                    self._change(request, size if self._is_more(size) else self.claim.size, timeout)
                finally:
                    self.has_caller = False
        elif not asked.cpu_fallback and (
            asked.size or asked.count > 1 or asked.devices or asked.mps or asked.models
        ):
            raise NoGpuError(
                "This process has a session on the CPU, since it found no GPU.",
                fix="Pass fallback='cpu' to this call as well, if the CPU will do.",
            )
        self.nesting.called(asked.size, use, id(caller.frame), None if request == old else old)
        if asked.auto and lease:
            console.say(f'mem="auto" keeps {self.claim.size}, since a session is live already.')
        if use is Use.PLAIN and asked.size:
            self._change(self.claim.request, self._needed(), timeout)
        if not asked.growth:
            self.runtime.preallocate(request, self.place)

    def resize(self, size: Size, timeout: float) -> None:
        if self.lease:
            request = self.claim.request
            with scheduled(self.lease.machine, request) as assignment:
                if size.whole and not self.lease.record.parent:
                    check_size_is_known(assignment)
                    cards = self.lease.cards
                    size = all_there_is(
                        self.claim._replace(count=len(cards)), self.lease.machine, cards
                    )
                self._change(request, size, timeout)
            self.nesting.resized(size)

    def give_back(self, ended: Hold | None = None) -> None:
        """Undo what blocks that have ended had added, the latest of them being *ended*."""
        request, size = self.claim.request, self._needed()
        if ended and ended.before:
            request = ended.before._replace(mps=request.mps)  # A client of MPS cannot leave it.
        with suppress(GpuSessionError):  # Under MPS, for one, the size can no longer change.
            self._change(request, self.claim.size if self._is_more(size) else size, 0)

    def _change(self, request: Request, size: Size, timeout: float) -> None:
        old, lease = self.claim, self.lease
        if lease is None or (request, size) == (old.request, old.size):
            return
        if request.mps and (size != old.size or not old.request.mps):
            self.runtime.check_mps(request, lease.machine, lease.cards)
        joins_mps = request.mps and not (old.request.mps or lease.machine.simulated)
        # Named as a newcomer would name it: joining changes where this process looks for MPS.
        server = mps_server(request, len(lease.cards)) if joins_mps else None
        self._resize_lease(lease, size, timeout)
        before = self.runtime.pin.snapshot()
        try:
            self.claim = old._replace(request=request, size=size)
            self.put_in_force()
        except IncompatibleError:  # MPS was asked for just now, and cannot be had.
            self.runtime.pin.revert(before)
            with suppress(GpuSessionError):
                self._resize_lease(lease, old.size, 0)
            self.claim = old
            raise
        if server:
            lease.name_server(server)
        if request.label != old.request.label:
            lease.rename(request.label)
        lease.announce_size()

    def _resize_lease(self, lease: HeldLease, size: Size, timeout: float) -> None:
        record, uuids = lease.record, tuple(lease.record.parts)
        if size != record.size and (size := lease.at_least(size)) != record.size:
            want = Want(size, len(uuids), uuids, "order", record.parent, record.id, record.id)
            want = want._replace(
                low=record.low,
                parkable=record.parkable,
                limits=record.limits,
                server=record.server,
                mps=bool(record.server),
            )
            lease.estimate.may_still_hold(record)
            Wait(lease, want, timeout, Caller()).until_granted()

    def _needed(self) -> Size:
        return max(self.nesting.needs(), key=self._bytes, default=self.claim.size)

    def _is_more(self, size: Size) -> bool:
        if size == self.claim.size or self.lease is None:
            return False
        if self.lease.record.size.whole or size.whole:
            return not self.lease.record.size.whole
        return self._bytes(size) > min(part.budget for part in self.lease.record.parts.values())

    def _bytes(self, size: Size) -> float:
        offer = self.lease.offer if self.lease else 0
        return size.nbytes or (size.share * offer if size.share else math.inf)

    def _warn_of_threads(self, asked: Request) -> None:
        """Warn once if rival threads share the session. A helper of the main thread may use it."""
        others, main = self.nesting.other_threads(), threading.main_thread()
        rivals = others and (asked.size or main not in {*others, threading.current_thread()})
        if rivals and self.lease and not self._told_of_threads:
            self._told_of_threads = True
            console.warn(
                "Several threads have called acquire(), but a process has only one lease, so they "
                "share one GPU and one budget. To give each task its own, run them in "
                "gpusession.Executor."
            )
