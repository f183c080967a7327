"""``acquire`` and ``Session``: the whole claim, from the request to the release."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Any, Literal, NoReturn

from . import _schedulers
from ._caps import driver
from ._caps.frameworks import ADAPTERS
from ._claim import guards
from ._claim.lease import HeldLease
from ._claim.notice import Notice
from ._claim.process import PROCESS, Phase, State
from ._claim.resolving import Claim, resolve, scheduled, within_assignment
from ._claim.runtime import Runtime, budgets, runtime_for
from ._claim.selecting import check_installed, find_machine, select
from ._claim.waiting import Wait
from ._core.model import Part, Want
from ._core.request import Request, parse_request, parse_timeout
from ._core.sizes import WHOLE, Size, parse_mem, show
from ._core.text import Table
from ._figures import Gpu, Usage
from .errors import GpuSessionError, IncompatibleError, InvalidRequestError


def acquire(
    mem: float | int | str | None = None,
    *,
    count: int = 1,
    growth: bool = True,
    timeout: float | None = None,
    devices: Iterable[int | str] | int | str | None = None,
    backend: str | Mapping[str, float] | None = None,
    label: str | None = None,
    policy: Literal["spread", "pack"] = "spread",
    fallback: Literal["cpu"] | None = None,
    mps: bool = False,
) -> Session:
    """Claim room on a GPU, pin this process to it, and cap its frameworks.

    The lease lasts until `Session.release`, the end of the ``with`` block, or the end of the
    process. While a session is live, another call returns it, resized if *mem* is given.

    Args:
        mem: The budget on each GPU, context included: a share (``0.3``, ``"30%"``), a size
            (``"8GiB"``, or an int of bytes), or None for the whole GPU.
        count: How many GPUs. They are granted together or not at all.
        growth: Take memory as needed. With False, take the budget at once.
        timeout: Seconds to wait for room. None waits as long as it takes, and 0 tries once.
        devices: Indices as ``nvidia-smi`` prints them, or UUIDs, in order of preference.
        backend: A framework that must be installed, or a split such as ``{"torch": 3, "cupy": 1}``.
        label: What others see beside this lease.
        policy: ``"spread"`` takes the emptiest GPU, ``"pack"`` the fullest that fits.
        fallback: ``"cpu"`` gives a CPU session where the machine has no GPU.
        mps: Run under NVIDIA MPS, for a cap that the driver enforces and for concurrent kernels.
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
    )
    check_installed(request)
    return open_session(request, Notice())


def current() -> Session | None:
    """This process's live session, if it has one."""
    session: Session | None = PROCESS.state.session
    return session


def open_session(request: Request, notice: Notice) -> Session:
    """`acquire` for a request that has been checked. *notice* says for whom it waits."""
    with PROCESS.exclusive(request.timeout) as timeout:
        PROCESS.release_if_task_ended()
        if session := current():
            # Two holders that each wait to grow would wait for each other.
            session._change(request, request.size, timeout or 0)
        else:
            session = _claim(request, timeout, notice)
        session._unentered += not session._entered[threading.get_ident()]
        return session


def _claim(request: Request, timeout: float | None, notice: Notice) -> Session:
    """Resolve, select, wait, pin and cap. If a step fails, those before it are undone."""
    machine, task = find_machine(cpu_fallback=request.cpu_fallback), _schedulers.task()
    runtime = runtime_for(machine, PROCESS.pin)
    if machine is None:
        session = Session(Claim(request), None, runtime)
        runtime.pin_and_cap(Claim(request), None)
        PROCESS.enter(State(Phase.ACTIVE, session, task=task))
        return session

    with scheduled(machine, request) as assignment, ExitStack() as rollback:
        runtime.check_process(machine)
        claim = resolve(request, machine, assignment)

        selection = select(claim, machine, runtime)
        runtime.check_mps(request, machine, selection.cards)
        uuids = tuple(card.uuid for card in selection.cards)

        # What this process holds already is on record, so that it does not wait for itself.
        leftovers = PROCESS.state.lease
        rollback.callback(PROCESS.enter, PROCESS.state)
        if selection.bound and leftovers is None:
            leftovers = HeldLease(machine, PROCESS.pin.caps, request.label)
            rollback.callback(leftovers.end)
            leftovers.go_idle(dict.fromkeys(uuids, Part(0)), selection.parent)
        if leftovers:
            claim = claim._replace(size=leftovers.estimate.at_least(claim.size))
        PROCESS.enter(PROCESS.state._replace(phase=Phase.WAITING))

        lease = HeldLease(machine, PROCESS.pin.caps, request.label)
        rollback.callback(lease.end)
        want = Want(
            claim.size,
            claim.count,
            uuids,
            policy="order" if claim.devices or selection.bound else request.policy,
            parent=selection.parent,
            replaces=leftovers.record.id if leftovers else None,
            owner=request.owner,
            mps=request.mps or driver.finds_mps(),
        )
        Wait(lease, want, timeout, notice, selection.passed_over).until_granted()

        rollback.callback(PROCESS.pin.revert, PROCESS.pin.snapshot())
        runtime.pin_and_cap(claim, lease)
        session = Session(claim, lease, runtime)
        if not request.growth:
            runtime.preallocate(request, session._place)

        PROCESS.enter(State(Phase.ACTIVE, session, lease, task))
        rollback.pop_all()
    if leftovers:
        leftovers.end()
    return session


class Session:
    """A lease, with the pin and the caps that go with it. Made by `acquire`."""

    def __init__(self, claim: Claim, lease: HeldLease | None, runtime: Runtime) -> None:
        self._claim, self._lease, self._runtime = claim, lease, runtime
        #: The place of its own GPU among those that are visible, which is 0 but for a rank.
        self._place = claim.job.index(claim.own) if claim.own else 0
        self._ordinal = self._place if runtime.on_gpu else None
        #: Open `with` blocks by thread; and calls of `acquire` outside them that none has taken up.
        self._entered: Counter[int] = Counter()
        self._unentered = 0

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """Each visible GPU, in CUDA's order. For a rank, the other ranks' too."""
        visible = budgets(self._claim, self._lease) if self._lease else {}
        return tuple(Gpu(c.index, c.uuid, c.name, budget) for c, budget in visible.items())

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

    def usage(self) -> Usage:
        """What this process and its descendants use, as NVML counts it."""
        lease = self._lease
        if lease is None or not self._runtime.on_gpu:
            note = "the GPU is simulated" if lease else "this is a CPU session"
            return Usage(None, None, self.memory, note)
        if self is not current():
            return Usage(None, lease.meter.peak, self.memory, "the session has ended")
        amounts = lease.meter.read(lease.record).values()
        if None in amounts:
            note = "NVML cannot attribute memory to processes here (a container, WSL or Windows)"
            if not all(map(lease.machine.gpus.read, lease.cards)):
                note = "the GPU has stopped answering"
            return Usage(None, lease.meter.peak, self.memory, note)
        return Usage(max(filter(None, amounts), default=0), lease.meter.peak, self.memory)

    def resize(self, mem: float | int | str | None, *, timeout: float | None = 0) -> None:
        """Change the budget on the same GPUs. Growth waits only if *timeout* says so."""
        size = parse_mem(mem)
        with PROCESS.exclusive(parse_timeout(timeout)) as left:
            self._check_live()
            self._change(self._claim.request, size, left)

    def release(self) -> None:
        """End the lease, however many blocks are open. It does nothing in a forked child."""
        with PROCESS.lock:
            if self is current():
                PROCESS.release()

    def __enter__(self) -> Session:
        with PROCESS.lock:
            self._check_live()
            if not self._entered[threading.get_ident()]:
                self._unentered = max(0, self._unentered - 1)
            self._entered[threading.get_ident()] += 1
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None and self._lease and self._runtime.on_gpu and self is current():
            with suppress(Exception):  # Nothing may take the place of the user's error.
                from ._claim.error_note import annotate

                annotate(error, self._lease)
        with PROCESS.lock:
            self._entered[threading.get_ident()] -= 1
            if not self._entered.total() and not self._unentered:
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
        rows = [(g.index, g.name, show(g.memory), self._claim.request.label) for g in self.gpus]
        return Table(title, ("GPU", "name", "budget", "label"), rows)

    def _check_live(self) -> None:
        if self is not current():
            raise InvalidRequestError("This session has ended.", fix="Call acquire() again.")

    def _change(self, asked: Request, size: Size | None, timeout: float | None) -> None:
        """Serve a further request on the same GPUs. With no *size*, the budget stays."""
        old, lease = self._claim, self._lease
        if lease is None:
            return
        request = old.request._replace(
            growth=old.request.growth and asked.growth,
            mps=old.request.mps or asked.mps,
            backends=asked.backends if len(asked.backends) > 1 else old.request.backends,
        )
        with scheduled(lease.machine, asked) as assignment:
            wanted = within_assignment(asked, size or WHOLE, lease.machine, assignment)
            if asked is not old.request:
                guards.same_gpus(
                    lease.machine, wanted.count, wanted.devices, old.job or lease.cards
                )
            new = old._replace(request=request, size=size or old.size)
            if new == old:
                return
            if request.mps and (new.size != old.size or not old.request.mps):
                self._runtime.check_mps(request, lease.machine, lease.cards)
            self._set_size(lease, lease.estimate.at_least(new.size), timeout)
            before = PROCESS.pin.snapshot()
            try:
                self._claim = self._claim._replace(request=request)
                self._runtime.pin_and_cap(self._claim, lease)
            except IncompatibleError:  # MPS was asked for just now, and cannot be had.
                PROCESS.pin.revert(before)
                with suppress(GpuSessionError):
                    self._set_size(lease, old.size, 0)
                self._claim = self._claim._replace(request=old.request)
                self._runtime.pin_and_cap(self._claim, lease)
                raise
            finally:
                lease.announce_size()

    def _set_size(self, lease: HeldLease, size: Size, timeout: float | None) -> None:
        if size != self._claim.size:
            record, uuids = lease.record, tuple(lease.record.parts)
            want = Want(size, len(uuids), uuids, "order", record.parent, record.id, record.id)
            lease.estimate.may_still_hold(record)
            Wait(lease, want, timeout, Notice()).until_granted()
            self._claim = self._claim._replace(size=size)
