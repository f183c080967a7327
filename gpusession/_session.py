"""``acquire`` and ``Session``: the whole claim, from the request to the release."""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal

from . import _guards, _pinning, _selection
from ._adapters import ADAPTERS
from ._adapters.caps import CAPS
from ._core.model import Card, Part, Want
from ._core.request import Request, parse_request, parse_timeout
from ._core.sizes import Size, parse_mem, show
from ._host import console, driver, environment, keeper, location, processes
from ._host.machine import Machine
from ._refusals import Check
from ._schedulers import spark
from ._scheduling import IdleWorker, scheduled
from ._selection import LEASE, Selection
from ._tenure import Tenure
from .errors import AcquireTimeoutError, GpuSessionError, IncompatibleError, InvalidRequestError

if TYPE_CHECKING:
    from ._core.tables import Table
    from ._figures import Gpu, Usage


class _Process:
    """CUDA's state belongs to the process, so ours does too."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.session: Session | None = None
        #: What a released session still holds on its GPUs.
        self.leftovers: Tenure | None = None
        self.look_after_leftovers: Callable[[], None] | None = None


_process = _Process()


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
    _selection.check_installed(request)
    return open_session(request)


def open_session(request: Request) -> Session:
    with _alone(request.timeout) as left:
        request = request._replace(timeout=left)
        _end_with_its_task()
        session = _process.session
        if session is None:
            session = _begin(request)
        else:
            session._reenter(request)
        session._unentered += not session._entered[threading.get_ident()]
        return session


def current() -> Session | None:
    """This process's live session, if it has one."""
    return _process.session


def own_entry() -> str | None:
    """The id of this process's lease, or of what is left of it."""
    tenure = _process.session._tenure if _process.session else _process.leftovers
    return tenure.lease.id if tenure else None


def _begin(request: Request) -> Session:
    machine = _selection.machine_for(request)
    if machine is None:
        environment.change(_pinning.ON_THE_CPU)
        _process.session = Session(request, None, Selection(()))
        return _process.session
    with scheduled(machine, request, fresh=LEASE not in os.environ) as request:
        return _claim(machine, request)


def _claim(machine: Machine, request: Request) -> Session:
    if not machine.simulated:
        _guards.guard_fork()
        location.warn_if_private(machine.ledger.location)
    request, selection = _selection.select(machine, request, CAPS)
    uuids, parent = selection.uuids, selection.parent.id if selection.parent else None
    _pinning.check_mps(request, machine, selection.cards)
    holder = processes.me(request.label)

    tenure, leftovers = Tenure(machine, CAPS, holder), _process.leftovers
    before = _pinning.Earlier(environment.snapshot(), CAPS.plan)
    try:
        if selection.bound and leftovers is None:
            leftovers = Tenure(machine, CAPS, holder)
            leftovers.go_idle(dict.fromkeys(uuids, Part(0)), parent)
        if leftovers:
            request = request._replace(size=leftovers.at_least(request.size))
        want = Want(
            request.size,
            request.count,
            uuids,
            policy="order" if request.devices or selection.bound else request.policy,
            parent=parent,
            replaces=leftovers.lease.id if leftovers else None,
            owner=request.owner,
            mps=request.mps or environment.finds_mps(),
        )
        tenure.claim(want, request.timeout, Check(machine, request, selection.passed_over, want))
        session = Session(request, tenure, selection)
        session._configure()
        if not request.growth and not machine.simulated:
            session._take_budget()
        keeper.keep(lambda: None if _end_with_its_task() else tenure.upkeep())
        _process.session = session
    except BaseException:
        tenure.end()
        if leftovers and leftovers is not _process.leftovers:
            leftovers.end()
        _pinning.withdraw(before)
        keeper.keep(_process.look_after_leftovers)
        raise
    _process.leftovers = _process.look_after_leftovers = None
    if leftovers:
        leftovers.end()
    return session


def _end_with_its_task() -> bool:
    """A Spark worker outlives its task, and must not keep that task's lease."""
    session, lock = _process.session, _process.lock
    if session is None or session._spark_task in (None, spark.attempt()):
        return False
    if lock.acquire(blocking=False):  # Whoever has it may be waiting for the keeper to stop.
        try:
            session.release()
        finally:
            lock.release()
    return True


class Session:
    """A lease, with the pin and the caps that go with it. Made by `acquire`."""

    def __init__(self, request: Request, tenure: Tenure | None, selection: Selection) -> None:
        self._request = request
        self._selection = selection
        self._spark_task = spark.attempt()
        self._tenure = tenure
        #: Open `with` blocks by thread; and calls of `acquire` outside them that none has taken up.
        self._entered: Counter[int] = Counter()
        self._unentered = 0

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """Each visible GPU, in CUDA's order. For a rank, the other ranks' too."""
        from ._figures import Gpu

        return tuple(Gpu(c.index, c.uuid, c.name, self._budgets[c.uuid]) for c in self._visible)

    @property
    def index(self) -> int | None:
        """The GPU's number in ``nvidia-smi``. Frameworks number it differently: see `device`."""
        return self.gpus[self._place].index if self._tenure else None

    @property
    def uuid(self) -> str | None:
        return self.gpus[self._place].uuid if self._tenure else None

    @property
    def name(self) -> str:
        return self.gpus[self._place].name if self._tenure else "cpu"

    @property
    def memory(self) -> int | None:
        """The budget that was granted, in bytes."""
        return self.gpus[self._place].memory if self._tenure else None

    @property
    def simulated(self) -> bool:
        return self._tenure is not None and self._tenure.machine.simulated

    @property
    def device(self) -> str:
        """``"cuda:0"``, or a rank's own; or ``"cpu"``, also when the GPU is simulated."""
        return "cpu" if self._ordinal is None else f"cuda:{self._ordinal}"

    @property
    def torch(self) -> Any:
        """A ``torch.device``. This and the next three import their framework."""
        return CAPS.adapters["torch"].device(self._ordinal)

    @property
    def tensorflow(self) -> Any:
        """A ``LogicalDevice``, for ``tf.device``."""
        return CAPS.adapters["tensorflow"].device(self._ordinal)

    @property
    def jax(self) -> Any:
        """A ``jax.Device``."""
        return CAPS.adapters["jax"].device(self._ordinal)

    @property
    def cupy(self) -> Any:
        """A ``cupy.cuda.Device``."""
        return CAPS.adapters["cupy"].device(self._ordinal)

    def usage(self) -> Usage:
        """What this process and its descendants use, as NVML counts it."""
        from ._figures import Usage

        if self._tenure is None or self.simulated:
            note = "the GPU is simulated" if self.simulated else "this is a CPU session"
            return Usage(None, None, self.memory, note)
        if self is not _process.session:
            return Usage(None, self._tenure.peak, self.memory, "the session has ended")
        amounts = self._tenure.use().values()
        if None in amounts:
            note = "NVML cannot attribute memory to processes here (a container, WSL or Windows)"
            if not all(map(self._tenure.machine.gpus.read, self._tenure.cards)):
                note = "the GPU has stopped answering"
            return Usage(None, self._tenure.peak, self.memory, note)
        return Usage(max(filter(None, amounts), default=0), self._tenure.peak, self.memory)

    def resize(self, mem: float | int | str | None, *, timeout: float | None = 0) -> None:
        """Change the budget on the same GPUs. Growth waits only if *timeout* says so."""
        size = parse_mem(mem)
        with _alone(parse_timeout(timeout)) as left:
            if self is not _process.session:
                raise InvalidRequestError("This session has ended.", fix="Call acquire() again.")
            self._change(self._request._replace(size=size, timeout=left))

    def release(self) -> None:
        """End the lease, however many blocks are open. It does nothing in a forked child."""
        with _process.lock:
            if self is not _process.session:
                return
            tenure = self._tenure
            try:
                _process.session = None
                keeper.keep(None)
                if tenure and not self.simulated and driver.started():
                    self._stay_bound(tenure)
                else:
                    _pinning.withdraw(_pinning.Earlier({}, None))
            finally:
                if tenure:
                    tenure.end()

    def __enter__(self) -> Session:
        with _process.lock:
            if self is not _process.session:
                raise InvalidRequestError("This session has ended.", fix="Call acquire() again.")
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
        if error is not None and self._ordinal is not None and self is _process.session:
            with suppress(Exception):  # Nothing may take the place of the user's error.
                from ._annotation import annotate

                annotate(error, self._tenure)  # type: ignore[arg-type]
        with _process.lock:
            self._entered[threading.get_ident()] -= 1
            if not self._entered.total() and not self._unentered:
                self.release()

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "A Session belongs to its process and cannot be sent to another. "
            "Send dev.device, or call gpusession.acquire() there."
        )

    @property
    def _ordinal(self) -> int | None:
        return None if self._tenure is None or self.simulated else self._place

    @property
    def _visible(self) -> Sequence[Card]:
        return (self._selection.job or self._tenure.cards) if self._tenure else ()

    @property
    def _budgets(self) -> dict[str, int]:
        parts = dict(self._selection.parent.parts) if self._selection.parent else {}
        parts.update(self._tenure.lease.parts if self._tenure else {})
        return {card.uuid: parts[card.uuid].budget for card in self._visible}

    @property
    def _place(self) -> int:
        return self._visible.index(self._tenure.cards[0]) if self._tenure else 0

    def _table(self) -> Table:
        from ._core.tables import Table

        title = f"Session on {self.device}{'' if self is _process.session else ', ended'}"
        rows = [(g.index, g.name, show(g.memory), self._request.label) for g in self.gpus]
        return Table(title, ("GPU", "name", "budget", "label"), rows)

    def _configure(self) -> None:
        assert self._tenure is not None
        _pinning.put_in_force(self._request, self._tenure, self._visible, self._budgets)

    def _take_budget(self) -> None:
        """For ``growth=False``. A framework that comes later takes it when it starts CUDA."""
        imported = [adapter.name for adapter in CAPS.imported()]
        for name in self._request.backends or (imported if len(imported) == 1 else ()):
            CAPS.adapters[name].start(self._ordinal or 0)

    def _reenter(self, request: Request) -> None:
        if self._tenure:
            with scheduled(self._tenure.machine, request, fresh=False) as assigned:
                _guards.guard_same_gpus(self._tenure.machine, assigned, self._visible)
        old = self._request
        self._change(
            old._replace(
                size=old.size if request.size == Size() else request.size,
                growth=old.growth and request.growth,
                mps=old.mps or request.mps,
                backends=request.backends if len(request.backends) > 1 else old.backends,
                # Two holders that each wait to grow would wait for each other.
                timeout=request.timeout or 0,
            )
        )

    def _change(self, request: Request) -> None:
        if self._tenure:  # A scheduler may have set a limit.
            with scheduled(self._tenure.machine, request, fresh=False):
                self._change_within_limits(request)

    def _change_within_limits(self, request: Request) -> None:
        old, tenure = self._request, self._tenure
        if tenure is None or request._replace(timeout=old.timeout) == old:
            return
        if request.mps and (request.size != old.size or not old.mps):
            _pinning.check_mps(request, tenure.machine, tenure.cards)
        request = request._replace(size=tenure.at_least(request.size))
        if request.size != old.size:
            lease = tenure.lease
            uuids = tuple(lease.parts)
            want = Want(request.size, len(uuids), uuids, "order", lease.parent, lease.id, lease.id)
            check = Check(tenure.machine, request, (), want)
            tenure.claim(want, request.timeout, check)
        before = _pinning.Earlier(environment.snapshot(), CAPS.plan)
        try:
            self._request = request
            self._configure()
        except IncompatibleError:  # MPS was asked for just now, and cannot be had.
            self._request = request._replace(mps=old.mps)
            _pinning.withdraw(before)
            self._configure()
            with suppress(GpuSessionError):
                self._change_within_limits(old._replace(timeout=0))
            raise
        if request.size != old.size:
            tenure.announce_size()

    def _stay_bound(self, tenure: Tenure) -> None:
        """CUDA cannot be stopped, so the pin and the caps stay, and what is held goes on record."""
        _pinning.end_inheritance()
        for adapter in CAPS.running():
            try:
                adapter.free_cache()
            except RuntimeError as error:  # After a GPU fault; that error is the one to show.
                console.say(f"{adapter.title}'s cache could not be freed: {error}")
        leftovers = _process.leftovers = tenure.leftovers()
        in_spark_worker = self._spark_task is not None
        _process.look_after_leftovers = (
            IdleWorker(leftovers) if in_spark_worker else leftovers.upkeep
        )
        keeper.keep(_process.look_after_leftovers)


@contextmanager
def _alone(timeout: float | None) -> Iterator[float | None]:
    """Keep other threads out. Gives what is left of *timeout*."""
    start, lock = time.monotonic(), _process.lock
    waited = not lock.acquire(blocking=False)
    # Even with no time to wait, let a thread finish that is only being granted its lease.
    patience = -1 if timeout is None else min(max(timeout, 2), threading.TIMEOUT_MAX)
    if waited and not lock.acquire(timeout=patience):
        raise AcquireTimeoutError("Another thread of this process is still waiting for a GPU.")
    try:
        yield max(0, timeout - (time.monotonic() - start)) if waited and timeout else timeout
    finally:
        lock.release()


def _in_child() -> None:
    """A child has its parent's pin and caps, but not its session."""
    global _process
    _process = _Process()
    if CAPS.plan:
        CAPS.plan = CAPS.plan._replace(preallocate=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
