"""Putting a grant in force: on CUDA, or on the CPU when the GPUs are simulated or missing."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import Any

from .._boot import _gpusession_builds as builds
from .._caps import console, driver
from .._caps.caps import OVERRIDE, REPORT_VARIABLE, Plan, read_build
from .._caps.import_hook import real_module
from .._core import visibility
from .._core.model import Card
from .._core.request import Request
from .._core.sizes import allowance
from .._gpu.machine import Machine
from .._ledger import location
from ..errors import IncompatibleError, InvalidRequestError
from . import guards
from .lease import HeldLease
from .pin import Pin
from .resolving import Claim


class Runtime:
    """Runs frameworks on the CPU, where there is nothing to check and nothing to cap."""

    on_gpu = False

    def __init__(self, pin: Pin) -> None:
        self.pin = pin

    def check_process(self, machine: Machine) -> None:
        """Raise or warn about what would spoil any claim by this process."""

    def known_builds(self, request: Request) -> list[dict[str, Any]]:
        """List the framework builds that the chosen GPUs will have to suit."""
        return []

    def check_mps(self, request: Request, machine: Machine, cards: Sequence[Card]) -> None:
        """Raise before any waiting if MPS was asked for and cannot be had."""

    def pin_and_cap(self, claim: Claim, lease: HeldLease | None) -> None:
        if lease:
            self.pin.pass_on(lease.record.id)
        self.pin.environment.change({"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"})

    def preallocate(self, request: Request, ordinal: int) -> None:
        """Take the budget now, for ``growth=False``. A later framework takes it as it starts."""


class CudaRuntime(Runtime):
    """Pins the process to real GPUs, and caps its frameworks there."""

    on_gpu = True

    def check_process(self, machine: Machine) -> None:
        guards.not_forked_after_cuda()
        if (report := os.getenv(REPORT_VARIABLE, "")).strip().lower() not in ("", "lease", "card"):
            raise InvalidRequestError(
                f"{REPORT_VARIABLE}={report!r} is not valid.", fix="Give 'card', or unset it."
            )
        location.warn_if_private(machine.ledger.location)

    def known_builds(self, request: Request) -> list[dict[str, Any]]:
        if not builds.wanted():
            return []
        known = list(request.builds)
        imported = (adapter.name for adapter in self.pin.caps.imported())
        for name in dict.fromkeys([*request.backends, *imported]):
            spec = None if _is_test_double(name) else find_package(name)
            if spec and spec.origin:
                known.append(build := read_build(name, spec.origin))
                if name in request.backends and build["gpu"] is False:
                    problem = f"backend={name!r} cannot use a GPU: it is {builds.describe(build)}."
                    raise IncompatibleError(problem, fix=f"Install a CUDA build. {OVERRIDE}")
        return known

    def check_mps(self, request: Request, machine: Machine, cards: Sequence[Card]) -> None:
        if request.mps:
            from .._gpu import mps  # On demand: a plain claim has no use for `subprocess`.

            mps.check_possible(machine.gpus.driver_version())
            if all(map(too_old_for_mps, cards)):
                raise mps.unusable(
                    "its memory limit needs a GPU of compute capability 7.0 or later"
                )
        elif self.pin.caps.plan and self.pin.caps.plan.hard and driver.started():
            console.warn("This process is still under the MPS limit that it started CUDA with.")

    def pin_and_cap(self, claim: Claim, lease: HeldLease | None) -> None:
        assert lease is not None
        pin, inherited = self.pin, Plan.inherited()
        pin.take_over()
        pin.pass_on(lease.record.id)
        # Under an inherited daemon the inherited limit would hold, whatever this budget is.
        hard = claim.request.mps or bool(inherited and inherited.hard and not driver.started())
        if hard:
            from .._gpu import mps

            pin.mps = pin.mps or mps.Client()
            pin.environment.change(
                pin.mps.join({c.uuid: n for c, n in budgets(claim, lease).items()})
            )
        elif claim.limits and len(lease.machine.cards) > 1:
            from .._schedulers.mps_limit import by_uuid

            pin.environment.change(by_uuid(claim.limits))
        plan = _plan(claim, lease, inherited)._replace(hard=hard)
        pin.caps.publish(plan)
        if hard and not driver.started():
            mps.verify(plan.uuids)
        guards.pin_holds(claim.job or lease.cards, pin.caps)
        pin.caps.enforce(plan)

    def preallocate(self, request: Request, ordinal: int) -> None:
        imported = [adapter.name for adapter in self.pin.caps.imported()]
        for name in request.backends or (imported if len(imported) == 1 else ()):
            if not _is_test_double(name):
                self.pin.caps.adapters[name].start(ordinal)


def runtime_for(machine: Machine | None, pin: Pin) -> Runtime:
    return CudaRuntime(pin) if machine and not machine.simulated else Runtime(pin)


def mps_server(request: Request, count: int) -> str | None:
    if not request.mps:
        return None
    from .._gpu import mps

    return mps.server_name(count)


def too_old_for_mps(card: Card) -> bool:
    return card.capability is not None and card.capability < (7, 0)


def budgets(claim: Claim, lease: HeldLease) -> dict[Card, int]:
    """Return the budget on each visible GPU, in CUDA's order.

    On the other ranks' GPUs, a rank has its job's budget, or else its own.
    """
    parts = {**(claim.inherited.parts if claim.inherited else {}), **lease.record.parts}
    own = min(part.budget for part in lease.record.parts.values())
    return {c: parts[c.uuid].budget if c.uuid in parts else own for c in claim.job or lease.cards}


def find_package(name: str) -> ModuleSpec | None:
    """Find where a framework is installed, without importing it."""
    import importlib.util  # A claim that knows of no framework has no use for it.

    return importlib.util.find_spec(name)


def _is_test_double(name: str) -> bool:
    return name in sys.modules and real_module(name) is None


def _plan(claim: Claim, lease: HeldLease, inherited: Plan | None) -> Plan:
    visible, machine = budgets(claim, lease), lease.machine
    totals = dict(zip(inherited.uuids, inherited.totals, strict=True)) if inherited else {}
    # With unified memory the reserve is ours, and CUDA knows nothing of it.
    totals |= {r.card.uuid: r.total if r.unified else r.capacity for r in lease.readings}
    size, parent = lease.record.size, lease.record.parent
    is_all = size.whole or bool(claim.own and not parent and size.share == 1)
    return Plan(
        pin=visibility.pin(list(visible), machine.cards, by_uuid=driver.finds_mps()),
        uuids=[card.uuid for card in visible],
        limits=[budget - allowance(budget) for budget in visible.values()],
        budgets=list(visible.values()),
        totals=[totals.get(card.uuid, max(totals.values())) for card in visible],
        split=dict(claim.request.backends),
        sole=is_all and (not parent or bool(inherited and inherited.sole)),
        preallocate=not claim.request.growth,
        own=claim.job.index(claim.own) if claim.own and len(claim.job) > 1 else None,
        cards=[(card.name, card.capability) for card in lease.cards],
        driver_cuda=machine.gpus.driver_cuda(),
        measure=claim.request.auto or bool(inherited and inherited.measure),
    )
