"""Which GPUs a request may be given at all, before any question of room."""

from __future__ import annotations

import importlib.util
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ._adapters.caps import OVERRIDE, Caps, read_build
from ._boot import _gpusession_builds as builds
from ._core import placement, reasons, visibility
from ._core.model import Card, Lease, Reason, Want
from ._core.queue import Verdict
from ._core.request import Request
from ._core.sizes import Size
from ._host import console, driver
from ._host.machine import Machine
from ._host.nvml import Unavailable
from ._schedulers import containers, slurm, torchrun
from .errors import (
    GpuSessionError,
    IncompatibleError,
    InvalidRequestError,
    NoGpuError,
    ReselectionError,
)

#: Children find the lease that they inherit here.
LEASE = "GPUSESSION_LEASE"
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_FINAL = ("prohibited", "too_small", "share_too_small")


class Selection(NamedTuple):
    #: In order of preference.
    cards: Sequence[Card]
    passed_over: Sequence[Reason] = ()
    #: Whether CUDA is running on exactly these.
    bound: bool = False
    #: The inherited lease to take a part of.
    parent: Lease | None = None
    #: For a rank, all of the job's GPUs. They stay visible, or NCCL would lose its fast paths.
    job: Sequence[Card] = ()

    @property
    def uuids(self) -> tuple[str, ...]:
        return tuple(card.uuid for card in self.cards)


def check_installed(request: Request) -> None:
    for name in request.backends:
        if sys.modules.get(name) is None and importlib.util.find_spec(name) is None:
            raise InvalidRequestError(
                f"backend={name!r} is not installed for {sys.executable}.",
                fix=f"Install it (it is the extra gpusession[{name}]), or leave backend=None.",
            )


def machine_for(request: Request) -> Machine | None:
    """None where there is no GPU and the request allows the CPU.

    A driver that is there but broken is an error all the same: nobody wants to find in the morning
    that their run crept along on the CPU.
    """
    try:
        machine = Machine()
    except Unavailable as failure:
        denied = failure.cause == "no_access" and slurm.job()
        if failure.cause != "no_driver" and not denied:
            raise failure.error from None
        problem, fix = failure.error.problem, failure.error.fix
    else:
        value = slurm.device_list(machine.cards)
        hidden = value is not None and visibility.names_no_gpu(value) and not driver.started()
        if machine.simulated or (machine.cards and not hidden):
            return machine
        if machine.cards:
            problem, fix = f"{_VISIBLE}={value!r} hides every GPU.", "Unset it, if they are yours."
        else:
            problem, fix = "The NVIDIA driver finds no GPU.", "Check `nvidia-smi`."
    if (
        slurm.job()
        and visibility.names_no_gpu(slurm.device_list(()) or "")
        and not os.environ.get("SLURM_JOB_GPUS")
    ):
        problem, fix = f"Slurm job {slurm.job()} was given no GPU.", slurm.NO_GPU
    if not request.cpu_fallback:
        other_ways = "To run without one, pass fallback='cpu' or set GPUSESSION_SIMULATE=4x24GiB."
        raise NoGpuError(problem, fix=f"{fix} {other_ways}")
    console.say(f"running on the CPU. {problem}")
    return None


def select(machine: Machine, request: Request, caps: Caps) -> tuple[Request, Selection]:
    """The GPUs for a request, and the request as it stands under an inherited lease."""
    id, rank = os.environ.get(LEASE), torchrun.new_rank()
    leases = machine.ledger.read(machine.uuids).leases if id else ()
    parent = next((lease for lease in leases if lease.id == id and lease.holder), None)
    if parent and rank:
        job = [card for card in _visible_now(machine) if card.uuid in parent.parts]
        if job:
            return _for_rank(machine, request, rank, parent, job)
    if rank and rank.peers > 1:
        console.warn(
            "Each rank is claiming a GPU for itself, as cuda:0. They may share a card or wait for "
            f"each other: start the job with `gpusession run --count {rank.peers} -- torchrun ...`."
        )
    if parent and request.count > len(parent.parts):
        raise NoGpuError(
            f"This process asks for {request}, under a lease of only {len(parent.parts)}.",
            fix="Give that lease more, as with `gpusession run --count`.",
        )
    selection = _allowed(machine, request, caps)
    inside = [card for card in selection.cards if parent and card.uuid in parent.parts]
    return request, selection._replace(cards=inside, parent=parent) if inside else selection


def _visible_now(machine: Machine) -> Sequence[Card]:
    if machine.simulated:
        return machine.cards
    return _named(driver.visible(), machine.cards) if driver.started() else inherited(machine.cards)


def _for_rank(
    machine: Machine, request: Request, rank: torchrun.Rank, parent: Lease, job: Sequence[Card]
) -> tuple[Request, Selection]:
    own, sharers = job[rank.place(len(job))], rank.sharers(len(parent.parts))
    guard_same_gpus(machine, request._replace(devices=None), job)
    size = request.size
    if size.whole and sharers > 1:  # All of it would leave the others waiting for ever.
        size = Size(nbytes=parent.parts[own.uuid].budget // sharers)
    elif sharers > 1 and not _fit_together(size, sharers, parent, own):
        raise NoGpuError(
            f"{sharers} ranks share GPU {own.index}, and the job's lease cannot give each {size}.",
            fix="Leave `mem` out in the ranks to divide the lease, or give the job more.",
        )
    bound = not machine.simulated and driver.started()
    return request._replace(size=size, count=1), Selection([own], (), bound, parent, job)


def _fit_together(size: Size, sharers: int, parent: Lease, card: Card) -> bool:
    budget = parent.parts[card.uuid].budget
    if size.share is None:
        return (size.nbytes or 0) * sharers <= budget
    whole = 1 if parent.size.whole else parent.size.share or budget / (card.memory or budget)
    return size.share * sharers <= whole + 1e-6


def _allowed(machine: Machine, request: Request, caps: Caps) -> Selection:
    asked = (
        None if request.devices is None else visibility.requested(request.devices, machine.cards)
    )
    if not machine.simulated and driver.started():
        return Selection(_bound(machine, request, asked, caps), bound=True)

    shown = machine.cards if machine.simulated else inherited(machine.cards)
    passed_over, cards, fixes = [], [], []
    known = [] if machine.simulated else _known_builds(request, caps)
    cuda = machine.gpus.driver_cuda() if known else None
    for card in machine.cards if asked is None else asked:
        if card.fault:
            cause, detail = "fault", card.fault
        elif card not in shown:
            cause, detail = "hidden", _hidden_by(card, machine.cards)
        elif card.parent and request.count > 1:
            cause, detail = "mig", "a process can use only one MIG slice"
        elif doom := _doom(known, card, cuda):
            cause, detail, fix = doom
            fixes.append(fix)
        else:
            cards.append(card)
            continue
        passed_over.append(reasons.passed_over(card, cause, detail))
    if len(cards) < request.count <= len(cards) + len(fixes):
        problem = f"The framework cannot use {'enough of the' if cards else 'any'} GPUs here."
        raise IncompatibleError(problem, passed_over, f"{fixes[0]} {OVERRIDE}")
    if len(cards) < request.count:
        raise _never(request, passed_over, f"{len(cards)} of its GPUs can be used", machine)
    return Selection(cards, passed_over)


def _hidden_by(card: Card, cards: Sequence[Card]) -> str:
    if slurm.job():
        return f"not given to Slurm job {slurm.job()}"
    name = _VISIBLE if card in containers.allowed(cards) else containers.SETTING
    return f"hidden by {name}={os.environ.get(name)!r}"


def _known_builds(request: Request, caps: Caps) -> list[dict[str, Any]]:
    if not builds.wanted():
        return []
    known = list(request.builds)
    for name in dict.fromkeys([*request.backends, *(adapter.name for adapter in caps.imported())]):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:
            known.append(read_build(name, spec.origin))
            if name in request.backends and known[-1]["gpu"] is False:
                problem = f"backend={name!r} cannot use a GPU: it is {builds.describe(known[-1])}."
                raise IncompatibleError(problem, fix=f"Install a CUDA build. {OVERRIDE}")
    return known


def _doom(known: Sequence[dict[str, Any]], card: Card, cuda: object) -> tuple[str, str, str] | None:
    """The cause, problem and fix, if one of these builds is certain to fail on this card."""
    verdicts = (builds.judge(build, card.name, card.capability, cuda) for build in known)
    return next((verdict[1:] for verdict in verdicts if verdict and verdict[0]), None)


def inherited(cards: Sequence[Card]) -> Sequence[Card]:
    """The cards that ``CUDA_VISIBLE_DEVICES``, a Slurm job and a container's list allow."""
    permitted = containers.allowed(cards)
    return [card for card in _listed(cards) if card in permitted]


def _listed(cards: Sequence[Card]) -> Sequence[Card]:
    value = slurm.device_list(cards)
    if value is None:
        return cards
    if not visibility.uses_indices(value) or visibility.names_no_gpu(value):
        return visibility.visible(value, cards)
    # Slurm numbers by bus, whatever CUDA would make of its list.
    setting = "PCI_BUS_ID" if slurm.job() else os.environ.get("CUDA_DEVICE_ORDER")
    order = visibility.cuda_order(cards, setting)
    if order is None and slurm.job() and not any(card.parent for card in cards):
        # A cgroup's renumbering leaves out the cards that it denies; a lost card keeps its number.
        order = [card for card in cards if "Permission" not in (card.fault or "")]
    if order is not None:
        return visibility.visible(value, order)
    seen = driver.ask_a_child()
    if seen is None:
        raise NoGpuError(
            f"It is not certain which GPUs {_VISIBLE}={value!r} means on this machine, and CUDA "
            "could not be started to ask.",
            fix="List UUIDs there (see `nvidia-smi -L`), or set CUDA_DEVICE_ORDER=PCI_BUS_ID.",
        )
    return _named(seen.uuids, cards)


class Check:
    """Called with each refusal. It raises if no amount of waiting could help."""

    def __init__(
        self, machine: Machine, request: Request, selection: Selection, want: Want
    ) -> None:
        self._machine, self._request, self._selection = machine, request, selection
        self._want = want
        self._hopeless_since: float | None = None
        self._possible_at: float | None = None

    def __call__(self, verdict: Verdict) -> None:
        want = self._want
        final = {uuid: fit for uuid, fit in verdict.fits.items() if fit.cause in _FINAL}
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
        why = [*self._selection.passed_over, *reasons.explain(verdict.rooms, final, want)]
        silent = [card for card in self._selection.cards if card.uuid not in verdict.fits]
        why += [reasons.passed_over(card, "fault", "it does not answer NVML") for card in silent]
        if final and all(fit.cause == "share_too_small" for fit in final.values()):
            problem = f"mem={want.size.share!r} is a budget that the CUDA context alone would fill."
            raise InvalidRequestError(problem, why, "Ask for a larger share.")
        raise _never(self._request, why, "too few of its GPUs could ever hold it", self._machine)

    def _owner_is_in_the_way(self, verdict: Verdict) -> bool:
        want = self._want
        if want.owner in (None, want.replaces):
            return False
        fitting = 0
        for room in verdict.rooms.values():
            own = tuple(t for t in room.tenants if t.lease.id == want.owner)
            alone = replace(room, tenants=own, outsiders=room.display, busy=False, unsettled=0)
            fitting += not placement.fit(alone, want).cause
        return fitting < want.count

    def _parent_is_in_the_way(self, verdict: Verdict) -> bool:
        """The parent is most likely waiting for us. But what looks like its use may be a sibling's
        that has just died, so this has to last."""
        now = time.monotonic()
        blocked = verdict.hopeless and all(
            t.lease.id == self._want.replaces for r in verdict.rooms.values() for t in r.tenants
        )
        self._hopeless_since = (self._hopeless_since or now) if blocked else None
        return self._hopeless_since is not None and now - self._hopeless_since > 1


def guard_same_gpus(machine: Machine, request: Request, held: Sequence[Card]) -> None:
    asked = visibility.requested(request.devices, machine.cards) if request.devices else held
    if request.count in (1, len(held)) and all(card in asked for card in held):
        return
    raise ReselectionError(
        f"This process has a session on GPU {_indices(held)}. "
        f"It cannot be given {_wanted(request)}.",
        fix="Release that session first. If it has started CUDA, only a new process (in a "
        "notebook, a restarted kernel) can use other GPUs.",
    )


def guard_fork() -> None:
    if driver.forked_after_start():
        raise ReselectionError(
            "This process was forked from one that had started CUDA, so CUDA cannot work in it.",
            fix="Start workers with 'spawn', as in multiprocessing.get_context('spawn'), "
            "or fork before anything touches CUDA.",
        )


def guard_pin(chosen: Sequence[Card], caps: Caps) -> None:
    """After the pin: another thread may have started CUDA while we waited."""
    if driver.started() and driver.visible() != [driver.bare(card.uuid) for card in chosen]:
        raise ReselectionError(
            f"CUDA was started{_by_whom(caps)} while acquire() was choosing a GPU.",
            fix="Call acquire() before starting threads that use the GPU.",
        )


def _bound(
    machine: Machine, request: Request, asked: Sequence[Card] | None, caps: Caps
) -> list[Card]:
    seen = _named(driver.visible(), machine.cards)
    complete = len(seen) == len(driver.visible()) == request.count
    if complete and (asked is None or all(card in asked for card in seen)):
        return seen
    raise ReselectionError(
        f"CUDA has already been started in this process{_by_whom(caps)}, and is bound for good to "
        f"GPU {_indices(seen)}. It cannot be given {_wanted(request)}.",
        fix="Call acquire() before anything touches CUDA, or use a new process. In a notebook, "
        "restart the kernel.",
    )


def _indices(cards: Sequence[Card]) -> str:
    return ", ".join(str(card.index) for card in cards)


def _wanted(request: Request) -> str:
    among = f" among devices={list(request.devices)}" if request.devices else ""
    return f"count={request.count}{among}"


def _by_whom(caps: Caps) -> str:
    running = [adapter.title for adapter in caps.running()]
    if running:
        return f" by {' and '.join(running)}"
    suspects = " or ".join(adapter.title for adapter in caps.imported())
    example = "torch.cuda.is_available()" if "PyTorch" in suspects else "listing its devices"
    return f", probably by {suspects} (even {example} does it)" if suspects else ""


def _named(bare_uuids: Sequence[str], cards: Sequence[Card]) -> list[Card]:
    known = {driver.bare(card.uuid): card for card in cards}
    return [known[uuid] for uuid in bare_uuids if uuid in known]


def _never(request: Request, why: Sequence[Reason], gist: str, machine: Machine) -> GpuSessionError:
    causes = {reason.cause for reason in why}
    if "too_small" in causes:
        fix = "Ask for less memory."
    elif "hidden" in causes and not slurm.job():
        fix = (
            f"gpusession only narrows {_VISIBLE}: unset or widen it, if the GPUs are yours to use."
        )
    elif causes & {"fault", "prohibited"}:
        fix = "Ask whoever runs this machine to look at `nvidia-smi`."
    else:
        fix = "Ask for fewer GPUs, or allow more in `devices`."
    kind = "simulated machine" if machine.simulated else "machine"
    return NoGpuError(f"This {kind} can never give {request}: {gist}.", why, fix)
