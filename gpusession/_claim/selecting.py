"""Which GPUs a claim may be given at all, before any question of room."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from .. import _schedulers
from .._boot import _gpusession_builds as builds
from .._caps import console
from .._caps.caps import OVERRIDE
from .._core import visibility
from .._core.model import Card
from .._core.request import Request
from .._gpu.machine import Machine
from .._gpu.nvml import Unavailable
from ..errors import IncompatibleError, InvalidRequestError, NoGpuError, Reason
from . import guards
from .lease import HeldLease
from .resolving import Claim
from .runtime import Runtime, find_package, too_old_for_mps


class Selection(NamedTuple):
    """The GPUs that a claim may have, and why it may not have the others."""

    #: In order of preference.
    cards: Sequence[Card]
    passed_over: Sequence[Reason] = ()
    #: Whether CUDA is running on these already.
    bound: bool = False
    #: The id of the inherited lease to take a part of.
    parent: str | None = None


def check_installed(request: Request) -> None:
    for name in request.backends:
        if sys.modules.get(name) is None and find_package(name) is None:
            raise InvalidRequestError(
                f"backend={name!r} is not installed for {sys.executable}.",
                fix="Install it, or leave backend=None.",
            )


def find_machine(*, cpu_fallback: bool = False) -> Machine | None:
    """Find the GPUs. Return None where there is none and the CPU will do.

    A driver that is there but broken is an error all the same: nobody wants to find in the morning
    that their run crept along on the CPU.
    """
    manager = _schedulers.device_manager()
    try:
        machine = Machine()
    except Unavailable as failure:
        denied = failure.cause == "no_access" and manager.manages_devices
        if failure.cause != "no_driver" and not denied:
            raise failure.error from None
        problem, fix = failure.error.problem, failure.error.fix
    else:
        value = None if machine.simulated else manager.device_list(machine.cards)
        hidden = value is not None and visibility.names_no_gpu(value)
        if machine.cards and (not hidden or machine.bound()):
            return machine
        problem, fix = "The NVIDIA driver finds no GPU.", "Check `nvidia-smi`."
        if machine.cards:
            problem = f"CUDA_VISIBLE_DEVICES={value!r} hides every GPU."
            fix = "Unset it, if they are yours."
    problem, fix = manager.why_no_gpu() or (problem, fix)
    if not cpu_fallback:
        other_ways = "To run without one, pass fallback='cpu' or set GPUSESSION_SIMULATE=4x24GiB."
        raise NoGpuError(problem, fix=f"{fix} {other_ways}")
    console.say(f"running on the CPU. {problem}")
    return None


def select(claim: Claim, machine: Machine, runtime: Runtime) -> Selection:
    """Choose the GPUs that a claim may wait for. Raise if there are too few."""
    bound, parent = machine.bound(), claim.inherited
    if claim.request.models:
        _check_models_exist(claim.request.models, machine)
    if claim.own:
        guards.same_model(claim.request.models, [claim.own])
        selection = Selection([claim.own], bound=bound is not None)
    elif bound is not None:
        guards.bound_gpus(machine, claim.count, claim.devices, bound, runtime.pin.caps)
        guards.same_model(claim.request.models, bound)
        selection = Selection(bound, bound=True)
    else:
        selection = _usable(claim, machine, runtime)
    inside = [card for card in selection.cards if parent and card.uuid in parent.parts]
    return selection._replace(cards=inside, parent=parent.id) if parent and inside else selection


def preferences(request: Request, cards: Sequence[Card]) -> tuple[int, ...]:
    """Rank each card by its model, the best lowest, if the request names several models."""
    if len(request.models) < 2:
        return ()
    from .._core import models

    return tuple(models.preference(card.name, request.models) or 0 for card in cards)


def check_builds(request: Request, lease: HeldLease, runtime: Runtime) -> None:
    """Raise if a framework that a later call names cannot run on the session's GPUs."""
    if not request.backends:
        return
    for build in runtime.known_builds(request):
        for card in lease.cards:
            cuda = lease.machine.gpus.driver_cuda()
            if (verdict := builds.judge(build, card.name, card.capability, cuda)) and verdict[0]:
                raise IncompatibleError(f"{verdict[2]}.", fix=f"{verdict[3]} {OVERRIDE}")


def _check_models_exist(wanted: Sequence[str], machine: Machine) -> None:
    names = dict.fromkeys(card.name for card in machine.cards if not card.fault)
    if not any(guards.is_of_model(name, wanted) for name in names):
        raise NoGpuError(
            f"No GPU here is of the model {' or '.join(map(repr, wanted))}. "
            f"This machine has: {', '.join(names)}.",
            fix="Give a part of one of those names.",
        )


def _usable(claim: Claim, machine: Machine, runtime: Runtime) -> Selection:
    asked = visibility.requested(claim.devices, machine.cards) if claim.devices else machine.cards
    shown, known = machine.inherited(), runtime.known_builds(claim.request)
    cuda = machine.gpus.driver_cuda() if known else None
    passed_over, cards, fixes = [], [], []
    for card in asked:
        verdicts = (builds.judge(build, card.name, card.capability, cuda) for build in known)
        if card.fault:
            cause, detail = "fault", card.fault
        elif not guards.is_of_model(card.name, claim.request.models):
            cause, detail = "model", f"its model is {card.name}"
        elif card not in shown:
            cause, detail = "hidden", _schedulers.why_hidden(card, machine.cards)
        elif card.parent and claim.count > 1:
            cause, detail = "mig", "a process can use only one MIG slice"
        elif claim.request.mps and too_old_for_mps(card):
            cause, detail = "mps", "MPS's memory limit needs compute capability 7.0"
            fixes.append("Leave mps out.")
        elif certain_failure := next((v for v in verdicts if v and v[0]), None):
            _, cause, detail, fix = certain_failure
            fixes.append(f"{fix} {OVERRIDE}")
        else:
            cards.append(card)
            continue
        passed_over.append(Reason(card.index, card.uuid, cause, detail))
    if len(cards) < claim.count <= len(cards) + len(fixes):
        problem = f"This job cannot use {'enough of the' if cards else 'any of the'} GPUs here."
        raise IncompatibleError(problem, passed_over, fixes[0])
    if len(cards) < claim.count:
        from .feasibility import never

        raise never(str(claim), passed_over, f"{len(cards)} of its GPUs can be used", machine)
    return Selection(cards, passed_over)
