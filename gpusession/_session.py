"""``acquire`` and ``Session``: the whole claim, from the request to the release."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import gpusession  # It loads `Gpu` and `Usage` on first use. Dataclasses are slow to define.

from . import _schedulers
from ._boot._gpusession_reports import report
from ._caps import console, driver
from ._caps.frameworks import ADAPTERS
from ._claim import guards
from ._claim.caller import Caller
from ._claim.exit_watch import ExitWatch
from ._claim.grant import Grant
from ._claim.lease import HeldLease, this_holder
from ._claim.nesting import Use, use_at
from ._claim.notice import ipython
from ._claim.process import PROCESS, Phase, State
from ._claim.resolving import Claim, resolve, scheduled
from ._claim.runtime import budgets, mps_server, runtime_for
from ._claim.selecting import Selection, check_installed, find_machine, preferences, select
from ._claim.waiting import Wait
from ._core.durations import parse_duration
from ._core.model import Part, Want
from ._core.request import Request, parse_request
from ._core.sizes import LEAST_BUDGET, Size, parse_mem, show
from ._core.text import Table
from ._gpu.machine import Machine
from .errors import AcquireTimeoutError, InvalidRequestError

if TYPE_CHECKING:
    from ._claim.auto_size import Sizer


def acquire(
    mem: float | int | str | None = None,
    *,
    count: int = 1,
    growth: bool = True,
    timeout: float | str | None = None,
    devices: Iterable[int | str] | int | str | None = None,
    backend: str | Mapping[str, float] | None = None,
    label: str | None = None,
    policy: Literal["spread", "pack"] = "spread",
    fallback: Literal["cpu"] | None = None,
    mps: bool = False,
    model: str | Iterable[str] | None = None,
    park_after: float | str | None = None,
) -> Session:
    """Claim room on a GPU, pin this process to it, and cap its frameworks.

    The lease lasts until `Session.release`, the end of the ``with`` block, or the end of the
    process. While a session is live, another call returns it. A plain call resizes it to *mem*.
    An inner ``with`` only ever adds to it, and gives that back at its end.

    Args:
        mem: The budget on each GPU, context included: a share (``0.3``, ``"30%"``), a size
            (``"8GiB"``, or an int of bytes), ``"auto"`` for what this job has needed before,
            ``"8G+"`` for that but at least 8 GiB, or None for the whole GPU.
        count: How many GPUs. They are granted together or not at all.
        growth: Take memory as needed. With False, take the budget at once.
        timeout: How long to wait for room, as seconds or as text such as ``"10m"``. None waits as
            long as it takes, and 0 tries once.
        devices: Indices as ``nvidia-smi`` prints them, or UUIDs, in order of preference.
        backend: A framework that must be installed, or a split such as ``{"torch": 3, "cupy": 1}``.
        label: What others see beside this lease. By default, the script, module or notebook.
        policy: ``"spread"`` takes the emptiest GPU, ``"pack"`` the fullest that fits.
        fallback: ``"cpu"`` gives a CPU session where the machine has no GPU.
        mps: Run under NVIDIA MPS, for a cap that the driver enforces and for concurrent kernels.
        model: A part of a GPU's name, such as ``"A100"``, or several in order of preference.
        park_after: In IPython or Jupyter, how long the session must go unused before its GPU
            memory may be moved to the host's, to let a waiter in. The next cell waits for the room.
    """
    request = parse_request(
        mem,
        frameworks=ADAPTERS,
        count=count,
        growth=growth,
        timeout=timeout,
        devices=devices,
        backend=backend,
        label=label,
        policy=policy,
        fallback=fallback,
        mps=mps,
        model=model,
    )
    check_installed(request)
    if park_after is None:
        return open_session(request, Caller(frame=sys._getframe(1)))
    from ._parking.notebook import session as notebook

    seconds = notebook.parse_park_after(park_after)
    session = open_session(request, Caller(frame=sys._getframe(1)))
    notebook.park_after(seconds)
    return session


def current() -> Session | None:
    """This process's live session, if it has one."""
    session: Session | None = PROCESS.state.session
    return session


def open_session(request: Request, caller: Caller) -> Session:
    """`acquire` for a request that has been checked."""

    def serve(timeout: float) -> Session:
        guards.not_parked()
        PROCESS.release_if_task_ended()
        if grant := PROCESS.state.grant:
            # Two holders that each wait to grow would wait for each other, so that is no default.
            grant.serve_again(request, 0 if request.timeout is None else timeout, caller)
        else:
            _claim(request, timeout, caller)
        session: Session = PROCESS.state.session
        return session

    grant, session = PROCESS.state.grant, current()
    if session and grant and grant.lease and grant.lease.wait and request == parse_request():
        # Another thread is waiting to grow, which need not hold up a call that changes nothing.
        grant.nesting.called(None, use_at(caller.frame))
        return session
    return PROCESS.exclusively(serve, math.inf if request.timeout is None else request.timeout)


def open_grant(request: Request, caller: Caller) -> tuple[Session, Grant]:
    """`open_session` for a launcher, which also needs what is behind the session."""
    session = open_session(request, caller)
    assert PROCESS.state.grant is not None
    return session, PROCESS.state.grant


def check_possible(request: Request) -> None:
    """Raise what a claim would raise before it began to wait. Nothing is claimed."""
    from ._claim.feasibility import Feasibility

    machine = find_machine()
    assert machine is not None
    with scheduled(machine, request) as assignment:
        claim, runtime = resolve(request, machine, assignment), runtime_for(machine, PROCESS.pin)
        selection = select(claim, machine, runtime)
        runtime.check_mps(request, machine, selection.cards)
        uuids = tuple(card.uuid for card in selection.cards)
        _mention_policy_problem(machine)
        size = Size(nbytes=LEAST_BUDGET) if request.auto else claim.size
        want = Want(request.floor or size, claim.count, uuids, limits=claim.limits, low=request.low)
        want = want._replace(parkable=_can_be_parked(request, machine, selection))
        Feasibility(machine, want, selection.passed_over).check_now(this_holder(request.label))


def _mention_policy_problem(machine: Machine) -> None:
    file = machine.policy_file()  # This also loads its parser before the ledger's lock is taken.
    if file and file.problem:
        console.say(file.problem)


def _can_be_parked(request: Request, machine: Machine, selection: Selection) -> bool:
    if not request.low or request.gives_way_itself:
        return False
    if request.count > 1 or (request.mps and not machine.simulated):
        return False
    from ._parking import checks

    return not any(checks.of_machine(machine, card) for card in selection.cards)


def _claim(request: Request, timeout: float, caller: Caller) -> None:
    """Resolve, select, wait, pin and cap. If a step fails, those before it are undone."""
    machine, before = find_machine(cpu_fallback=request.cpu_fallback), PROCESS.state
    runtime = runtime_for(machine, PROCESS.pin)
    with ExitStack() as rollback:
        rollback.callback(PROCESS.enter, before)
        PROCESS.enter(before._replace(phase=Phase.WAITING))
        request = request._replace(identity=request.identity or caller.identity(request))
        claim, lease, sizer = Claim(request), None, None
        if machine:
            with scheduled(machine, request) as assignment:
                runtime.check_process(machine)
                claim = resolve(request, machine, assignment)
                selection = select(claim, machine, runtime)
                runtime.check_mps(request, machine, selection.cards)
                lease, sizer = _wait_for_lease(claim, machine, selection, timeout, caller)
                if claim.note and not sizer:
                    console.say(claim.note)
                claim = claim._replace(size=lease.record.size) if sizer else claim

        pin_before = PROCESS.pin.snapshot()
        rollback.callback(PROCESS.pin.revert, pin_before)
        grant = Grant(claim, lease, runtime)
        grant.put_in_force()
        if not request.growth:
            runtime.preallocate(request, grant.place)

        grant.nesting.called(claim.size, Use.UNKNOWN)
        # A part of a lease is in the history as that lease, and a launcher records its own jobs.
        grant.is_recorded = bool(caller.frame and lease and (sizer or not lease.record.parent))
        grant.asked_at = caller.asked_at
        if lease and lease.record.parent and request.size:
            report(part=lease.budget)  # `run --mem auto` has to leave room for it.
        if sizer:
            sizer.conclude(grant)
        # On a real GPU the lease takes the place of what an earlier session had left behind.
        beneath = None if runtime.on_gpu else before
        task = _schedulers.task()
        if caller.frame and grant.is_recorded and ipython() is None:
            rollback.callback(grant.stop_exit_watch)
            grant.exit_watch = ExitWatch(caller.frame, reads_stderr=request.auto)
        PROCESS.enter(State(Phase.ACTIVE, Session(grant), lease, grant, task, beneath, pin_before))
        rollback.pop_all()


def _wait_for_lease(
    claim: Claim, machine: Machine, selection: Selection, timeout: float, caller: Caller
) -> tuple[HeldLease, Sizer | None]:
    request, size = claim.request, claim.size
    uuids = tuple(card.uuid for card in selection.cards)
    # What this process holds already is on record, so that it does not wait for itself.
    leftovers = PROCESS.state.lease if selection.bound else None
    if selection.bound and leftovers is None:
        leftovers = PROCESS.new_lease(machine, request.label)
        leftovers.note_leftovers(dict.fromkeys(uuids, Part(0)), selection.parent)
    want = Want(
        size,
        claim.count,
        uuids,
        policy="order" if claim.devices or selection.bound else request.policy,
        parent=selection.parent,
        replaces=leftovers.record.id if leftovers else None,
        owner=request.owner,
        mps=request.mps or driver.finds_mps(),
        low=request.low or bool(claim.inherited and claim.inherited.low),
        preferences=preferences(request, selection.cards),
        limits=claim.limits,
        server=mps_server(request, claim.count) if not machine.simulated else None,
        slack=claim.slack,
        auto=request.auto,
        parkable=_can_be_parked(request, machine, selection),
        max_time=request.max_time if request.max_time < 2**39 else None,
    )
    _mention_policy_problem(machine)
    caller.was_accepted = request.was_accepted
    lease, sizer = PROCESS.new_lease(machine, request.label), None
    lease.meter.start(PROCESS.pin.caps, err_high=request.auto)
    if request.auto and request.identity:
        from ._claim.auto_size import Sizer  # On demand: no other claim may open the store.

        sizer = Sizer(request, request.identity, want, lease, can_retry=caller.frame is None)

    def wanted() -> Want:
        now = sizer.want() if sizer else want
        if (now.auto or now.low) and not (now.parent or machine.simulated):
            from ._claim.expected_load import with_load

            now = with_load(now, machine, request.identity)
        return now._replace(size=leftovers.at_least(now.size)) if leftovers else now

    try:
        Wait(lease, wanted(), timeout, caller, selection.passed_over, wanted).until_granted()
    except (AcquireTimeoutError, KeyboardInterrupt) as error:
        if caller.frame and not selection.parent:
            PROCESS.record_wait_given_up(caller.asked_at, request.label, error)
        raise
    return lease, sizer


class Session:
    """A lease, with the pin and the caps that go with it. Made by `acquire`."""

    def __init__(self, grant: Grant) -> None:
        self._grant, self._lease, self._place = grant, grant.lease, grant.place
        self._ordinal = grant.place if grant.runtime.on_gpu else None

    @property
    def gpus(self) -> tuple[gpusession.Gpu, ...]:
        """Each visible GPU, in CUDA's order. For a rank, the other ranks' too."""
        visible = budgets(self._grant.claim, self._lease) if self._lease else {}
        return tuple(
            gpusession.Gpu(c.index, c.uuid, c.name, budget) for c, budget in visible.items()
        )

    @property
    def index(self) -> int | None:
        """The GPU's number in ``nvidia-smi``. Frameworks number it differently: see `device`."""
        return self.gpus[self._place].index if self._lease else None

    @property
    def uuid(self) -> str | None:
        return self.gpus[self._place].uuid if self._lease else None

    @property
    def name(self) -> str:
        return self.gpus[self._place].name if self._lease else "cpu"

    @property
    def memory(self) -> int | None:
        """The budget that was granted, in bytes."""
        return self.gpus[self._place].memory if self._lease else None

    @property
    def simulated(self) -> bool:
        return self._lease is not None and self._lease.machine.simulated

    @property
    def device(self) -> str:
        """``"cuda:0"``, or a rank's own; or ``"cpu"``, also when the GPU is simulated."""
        return "cpu" if self._ordinal is None else f"cuda:{self._ordinal}"

    @property
    def torch(self) -> Any:
        """A ``torch.device``. This and the next three import their framework."""
        return PROCESS.pin.caps.adapters["torch"].device(self._ordinal)

    @property
    def tensorflow(self) -> Any:
        """A ``LogicalDevice``, for ``tf.device``."""
        return PROCESS.pin.caps.adapters["tensorflow"].device(self._ordinal)

    @property
    def jax(self) -> Any:
        """A ``jax.Device``."""
        return PROCESS.pin.caps.adapters["jax"].device(self._ordinal)

    @property
    def cupy(self) -> Any:
        """A ``cupy.cuda.Device``."""
        return PROCESS.pin.caps.adapters["cupy"].device(self._ordinal)

    def usage(self) -> gpusession.Usage:
        """What this process and its descendants use, as NVML counts it."""
        lease = self._lease
        if lease is None or self._ordinal is None:
            note = "the GPU is simulated" if lease else "this is a CPU session"
            return gpusession.Usage(None, None, self.memory, note)
        if self is not current():
            return gpusession.Usage(None, lease.meter.peak, self.memory, "the session has ended")
        amounts = lease.meter.read(lease.record).values()
        if None in amounts:
            note = "NVML cannot attribute memory to processes here (a container, WSL or Windows)"
            if not all(map(lease.machine.gpus.read, lease.cards)):
                note = "the GPU has stopped answering"
            return gpusession.Usage(None, lease.meter.peak, self.memory, note)
        return gpusession.Usage(
            max(filter(None, amounts), default=0), lease.meter.peak, self.memory
        )

    def resize(self, mem: float | int | str | None, *, timeout: float | str | None = 0) -> None:
        """Change the budget on the same GPUs. Growth waits only if *timeout* says so."""
        size = parse_mem(mem)

        def change(left: float) -> None:
            self._check_live()
            self._grant.resize(size, left)

        PROCESS.exclusively(
            change, math.inf if timeout is None else parse_duration("timeout", timeout)
        )

    def release(self) -> None:
        """End the lease, however many blocks are open. It does nothing in a forked child.

        If another thread is waiting to make the lease grow, its call raises an error.
        """
        if self is not current():
            return
        guards.not_parked()
        try:
            self._grant.error = self._grant.error or sys.exc_info()[1]  # As in a `finally`.
            if self._lease:
                self._lease.cancel_wait()
            PROCESS.exclusively(lambda _: PROCESS.release() if self is current() else None)
        finally:
            if self._lease and self is current():  # Ctrl-C has come first.
                self._lease.cancelled = False

    def __enter__(self) -> Session:
        frame = sys._getframe(1)

        def enter(timeout: float) -> None:
            self._check_live()
            self._grant.nesting.enter(self._grant.claim.size, frame)
            if self._grant.nesting.ends_with_a_block:  # `__exit__` will be told how it ends.
                self._grant.stop_exit_watch()

        if not PROCESS.unless_resizing(enter):
            enter(0)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self is not current():
            return
        if error is not None and self._lease and self._ordinal is not None:
            with suppress(Exception):  # Nothing may take the place of the user's error.
                from ._claim.error_note import annotate

                annotate(error, self._lease)
        nesting = self._grant.nesting
        ended = nesting.leave(sys._getframe(1))
        self._grant.error = error if nesting.is_over else None

        def settle(timeout: float) -> None:
            if self is not current():
                return
            if nesting.is_over:
                PROCESS.release()
            else:
                self._grant.give_back(ended)

        # Where another thread waits to grow, the upkeep gives back later what this block added.
        if not PROCESS.unless_resizing(settle) and nesting.is_over and not self._grant.has_caller:
            self.release()

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Session belongs to its process and cannot be sent to another. "
            "Send dev.device, or call gpusession.acquire() there."
        )

    def _table(self) -> Table:
        title = f"Session on {self.device}{'' if self is current() else ', ended'}"
        rows = [
            (g.index, g.name, show(g.memory), self._lease and self._lease.holder.label)
            for g in self.gpus
        ]
        return Table(title, ("GPU", "name", "budget", "label"), rows)

    def _check_live(self) -> None:
        guards.not_parked()
        if self is not current():
            raise InvalidRequestError("This session has ended.", fix="Call acquire() again.")
