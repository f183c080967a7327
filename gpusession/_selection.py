"""Which GPUs a request may be given at all, before any question of room."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _guards
from ._adapters.caps import OVERRIDE, Caps, read_build
from ._boot import _gpusession_builds as builds
from ._core import reasons, visibility
from ._core.model import Card, Lease, Reason
from ._core.request import Request
from ._core.sizes import Size
from ._host import console, driver
from ._host.machine import Machine
from ._host.nvml import Unavailable
from ._refusals import never
from ._schedulers import containers, slurm, torchrun
from .errors import (
    IncompatibleError,
    InvalidRequestError,
    NoGpuError,
)

#: Children find the lease that they inherit here.
LEASE = "GPUSESSION_LEASE"
_VISIBLE = "CUDA_VISIBLE_DEVICES"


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
    if slurm.gave_no_gpu():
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
    return (
        _guards.named(driver.visible(), machine.cards)
        if driver.started()
        else inherited(machine.cards)
    )


def _for_rank(
    machine: Machine, request: Request, rank: torchrun.Rank, parent: Lease, job: Sequence[Card]
) -> tuple[Request, Selection]:
    own, sharers = job[rank.place(len(job))], rank.sharers(len(parent.parts))
    _guards.guard_same_gpus(machine, request._replace(devices=None), job)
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
        return Selection(_guards.bound(machine, request, asked, caps), bound=True)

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
        elif request.mps and card.capability and card.capability < (7, 0):
            cause, detail = "mps", "MPS's memory limit needs compute capability 7.0"
            fixes.append("Leave mps out.")
        elif doom := _doom(known, card, cuda):
            cause, detail, fix = doom
            fixes.append(f"{fix} {OVERRIDE}")
        else:
            cards.append(card)
            continue
        passed_over.append(reasons.passed_over(card, cause, detail))
    if len(cards) < request.count <= len(cards) + len(fixes):
        problem = f"This job cannot use {'enough of the' if cards else 'any of the'} GPUs here."
        raise IncompatibleError(problem, passed_over, fixes[0])
    if len(cards) < request.count:
        raise never(request, passed_over, f"{len(cards)} of its GPUs can be used", machine)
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
    permitted = set(containers.allowed(cards)) & set(slurm.allowed(cards))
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
        order = slurm.not_denied(cards)
    if order is not None:
        return visibility.visible(value, order)
    seen = driver.ask_a_child()
    if seen is None:
        raise NoGpuError(
            f"It is not certain which GPUs {_VISIBLE}={value!r} means on this machine, and CUDA "
            "could not be started to ask.",
            fix="List UUIDs there (see `nvidia-smi -L`), or set CUDA_DEVICE_ORDER=PCI_BUS_ID.",
        )
    return _guards.named(seen.uuids, cards)
