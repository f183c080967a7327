"""``acquire(park_after=...)``: a notebook that gives way while nobody uses it."""

import atexit
import functools
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ..._caps import console, driver
from ..._claim.lease import HeldLease
from ..._claim.notice import Notice, ipython
from ..._claim.process import PROCESS
from ..._core.durations import parse_duration, show_duration
from ..._gpu.relay import Relay
from ..._os.threads import Periodic
from ...errors import GpuSessionError, InvalidRequestError
from .. import checks
from ..lease import ParkableLease
from ..parker import Parker, ReturnMode
from ..tracer import CannotPark
from . import background, gates


def parse_park_after(value: object) -> float:
    seconds = parse_duration("park_after", value)
    if ipython() is None:
        raise InvalidRequestError(
            "park_after works only in IPython and Jupyter, where code runs one cell at a time.",
            fix="To let a script give way, start it with `gpusession run --priority low`.",
        )
    kernel = getattr(ipython(), "kernel", None)
    if kernel is not None and not hasattr(kernel, "do_debug_request"):
        raise InvalidRequestError(
            "park_after needs ipykernel 6 or later, and this notebook has another kernel.",
            fix="Run `pip install --upgrade ipykernel` and restart it, or leave park_after out.",
        )
    return seconds


def park_after(seconds: float) -> None:
    """Lets the live session be parked once it has gone unused for this long."""
    lease, plan = PROCESS.state.lease, PROCESS.pin.caps.plan
    if lease is None or not PROCESS.state.grant or not PROCESS.state.grant.lease:
        return
    mps = bool(plan and plan.hard) or bool(driver.under_mps())
    if why := checks.of_lease(lease.machine, lease.record, mps=mps, traced=False):
        console.warn(f"This session will keep its room and not be parked, since {why}.")
    else:
        _notebook().watch(lease, seconds)


class _Notebook:
    """The gates ask this before they let anything through that could run the user's code."""

    def __init__(self) -> None:
        self._parker: _SessionParker | None = None
        self._ticker = Periodic("gpusession-parking", self._tick, period=0.2)
        self.lock = threading.RLock()
        #: What is running, with "first" for the cell that ran when the gates were put up.
        self.running: set[object] = {"first"}
        self.used_at = time.time()
        self.is_parked = False
        self.return_mode: ReturnMode | None = None
        #: What its user is to hear at the next cell.
        self.news: list[str] = []
        self.is_lost = False
        self.gates = gates.install(ipython(), self)
        ipython().events.register("post_execute", self._first_cell_has_ended)

    def watch(self, lease: HeldLease, seconds: float) -> None:
        if self._parker is None or self._parker.held is not lease:
            if self._parker:
                self._parker.close()
            self._parker = _SessionParker(self, lease)
        self._parker.seconds = seconds
        self._parker.tick()
        self._ticker.start()

    @contextmanager
    def in_use(self, *, by_its_user: bool) -> Iterator[None]:
        """Keeps parking from beginning during the block. Only its user's acts put it off."""
        try:
            with self.lock:
                self.running.add(mark := object())
            yield
        finally:
            self.used_at = time.time() if by_its_user else self.used_at
            self.running.discard(mark)

    def come_back(self, *, wait: bool) -> bool:
        """Brings a parked session back, and returns whether it is on the GPU now.

        With *wait* it goes ahead of all waiters. Without, it only takes room that is free.
        """
        has_left = self._parker and self._parker.held.record.parked
        if self.is_parked and not self.is_lost and (wait or (has_left and not self.return_mode)):
            mode = self.return_mode = ReturnMode.FIRST if wait else ReturnMode.IF_FREE
            try:
                while self.is_parked and not self.is_lost and (wait or self.return_mode is mode):
                    time.sleep(0.01)
            finally:
                self.return_mode = None if self.return_mode is mode else self.return_mode
        if wait:
            while self.news:
                console.say(self.news.pop(0))
            if self.is_lost:
                raise GpuSessionError(
                    "This kernel has lost its GPU memory.",
                    fix="Save what is on the host in a %%parked cell, and restart it.",
                )
        return not self.is_parked

    def _first_cell_has_ended(self) -> None:
        # A magic such as %run has cells of its own, which end while the user's still goes on.
        is_nested = any(f.f_code.co_name == "run_code" for f, _ in traceback.walk_stack(None))
        if "first" in self.running and not is_nested:
            self.used_at = time.time()
            self.running.discard("first")

    def _tick(self) -> None:
        if (parker := self._parker) and parker.held is PROCESS.state.lease:
            parker.tick()
        elif parker:
            self._parker = None
            parker.close()


_notebook = functools.cache(_Notebook)


class _SessionParker(Parker):
    def __init__(self, notebook: _Notebook, lease: HeldLease) -> None:
        super().__init__(ParkableLease(lease.machine, lease.record, lease.entry))
        self._notebook, self.held, self.seconds = notebook, lease, 0.0
        self._collects = self._has_begun = False
        self._told: set[str] = set()
        self._relay = Relay()

    def readiness(self) -> str | None:
        worked = 0 if self.held.machine.simulated else self.held.activity.last_work
        unused = time.time() - max(self._notebook.used_at, worked)
        if self.seconds == float("inf"):
            return None
        return "now" if unused >= self.seconds and not self._notebook.running else "later"

    def return_mode(self) -> ReturnMode | None:
        return self._notebook.return_mode

    def found_no_room(self) -> None:
        if self._notebook.return_mode is ReturnMode.IF_FREE:
            self._notebook.return_mode = None

    def notice(self) -> Notice:
        return Notice()

    def free_caches(self) -> None:
        caps = PROCESS.pin.caps
        if caps.plan and caps.plan.preallocate:  # With growth=False the cache is what it asked for.
            return
        with self._notebook.lock:
            running = caps.running() if self.readiness() == "now" else []
            # Code of the user's could be capturing a CUDA graph, which freeing memory would spoil.
            if running and not background.find(ipython(), has_context=True):
                for adapter in running:
                    adapter.free_cache()

    def begin(self, users: list[int]) -> None:
        with self._notebook.lock:
            if self.readiness() != "now":
                raise CannotPark("")
            leases = self.held.machine.ledger.read(self.held.machine.uuids).leases
            if set(users) - {os.getpid()} or len(self.lease.with_parts(leases)) > 1:
                raise CannotPark("another of its processes uses the GPU")
            if culprit := background.find(ipython(), has_context=bool(users)):
                raise CannotPark(f"{culprit} might use the GPU")
            self._notebook.is_parked = self._has_begun = True
        # A collection could free a tensor, in any thread.
        self._collects = gc.isenabled()
        gc.disable()
        atexit.register(_exit_soon)
        if users:
            self._relay("cards")  # It starts now, and not under the ledger's lock.
            self.held.machine.gpus.relay = self._relay
        PROCESS.keep_off_the_driver(driver.visible())

    def commit(self, why: str) -> None:
        unused = show_duration(time.time() - self._notebook.used_at)
        when = time.strftime("%H:%M")
        self._notebook.news.append(
            f"after {unused} unused, this session was parked at {when} {why}."
        )

    def end(self, refusal: CannotPark | None, *, is_lost: bool) -> None:
        notebook = self._notebook
        if is_lost:
            notebook.news.append(f"the restore has failed: {refusal}.")
            notebook.is_lost = True
            return
        if refusal and self._has_begun:
            notebook.news = [text for text in notebook.news if "was parked at" not in text]
        if refusal and str(refusal) and str(refusal) not in self._told:
            self._told.add(str(refusal))
            notebook.news.append(f"this session was not parked for a waiter, since {refusal}.")
        if self._has_begun:
            self._has_begun = False
            self.held.machine.gpus.relay = None
            self._relay.close()
            self.held.activity.start()
            PROCESS.keep_off_the_driver(None)
            atexit.unregister(_exit_soon)
            if self._collects:
                gc.enable()
            notebook.used_at, notebook.is_parked = time.time(), False
            notebook.gates.deliver_postponed()


def _exit_soon() -> None:
    """Ends the process in 10 seconds, since a framework's clean-up may wait for the GPU."""
    if sys.platform == "linux":
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
