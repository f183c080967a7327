"""Putting a grant in force, for this process and its children, and taking it back."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from . import _children, _guards
from ._adapters.caps import CAPS, Plan, take_over
from ._core import visibility
from ._core.model import Card
from ._core.request import Request
from ._core.sizes import allowance
from ._host import console, driver, environment
from ._host.machine import Machine
from ._schedulers import torchrun
from ._selection import LEASE
from ._tenure import Tenure

ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


class Earlier(NamedTuple):
    """What was in force before a claim."""

    settings: Mapping[str, tuple[str | None, str | None]]
    plan: Plan | None


def check_mps(request: Request, machine: Machine, cards: Sequence[Card]) -> None:
    if request.mps and not machine.simulated:
        from ._host import mps  # On demand: a plain claim has no use for `subprocess`.

        mps.check_possible(cards, machine.gpus.driver_version())
    elif CAPS.plan and CAPS.plan.hard and driver.started():
        console.warn("This process is still under the MPS limit that it started CUDA with.")


def put_in_force(
    request: Request, tenure: Tenure, visible: Sequence[Card], budgets: Mapping[str, int]
) -> None:
    """*visible* and *budgets* are the lease's; or for a rank, those of its whole job."""
    take_over()
    environment.change({LEASE: tenure.lease.id, **torchrun.mark()})
    _children.pin_changed(live=True)
    if tenure.machine.simulated:
        environment.change(ON_THE_CPU)
        return
    # Under an inherited daemon the inherited limit would hold, whatever this budget is.
    inherited = Plan.inherited()
    request = request._replace(
        mps=request.mps or bool(inherited and inherited.hard and not driver.started())
    )
    if request.mps:
        from ._host import mps

        environment.change(mps.join(budgets))
    plan = _plan(request, tenure, visible, budgets)
    CAPS.publish(plan)
    if request.mps and not driver.started():
        mps.verify(plan.uuids)
    _guards.guard_pin(visible, CAPS)
    CAPS.enforce(plan)


def withdraw(earlier: Earlier) -> None:
    environment.revert(earlier.settings)
    mps = sys.modules.get(f"{__package__}._host.mps")
    if mps and not driver.started():
        mps.leave()
    CAPS.enforce(earlier.plan or Plan.inherited())
    _children.pin_changed(live=False)


def end_inheritance() -> None:
    """The pin and the caps stay, but children are no longer under a lease."""
    environment.restore(LEASE, torchrun.OWNER)
    _children.pin_changed(live=False)


def _plan(
    request: Request, tenure: Tenure, visible: Sequence[Card], budgets: Mapping[str, int]
) -> Plan:
    # A rank keeps the job's caps on the other ranks' GPUs, in case it strays onto one.
    job = Plan.inherited()
    totals = dict(zip(job.uuids, job.totals, strict=True)) if job else {}
    totals |= {reading.card.uuid: reading.capacity for reading in tenure.readings}
    return Plan(
        pin=visibility.pin(visible, tenure.machine.cards, by_uuid=environment.finds_mps()),
        uuids=list(budgets),
        limits=[budget - allowance(budget) for budget in budgets.values()],
        totals=[totals.get(uuid, max(totals.values())) for uuid in budgets],
        split=dict(request.backends),
        sole=request.size.whole and (not tenure.lease.parent or bool(job and job.sole)),
        preallocate=not request.growth,
        own=visible.index(tenure.cards[0]) if len(visible) > len(tenure.cards) else None,
        hard=request.mps,
        cards=[(card.name, card.capability) for card in tenure.cards],
        driver_cuda=tenure.machine.gpus.driver_cuda(),
    )
