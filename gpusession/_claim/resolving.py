"""What a request means here, given the scheduler, the launcher and any inherited lease."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from .. import _schedulers
from .._caps import console
from .._core import visibility
from .._core.model import Card, Lease
from .._core.request import Request, describe
from .._core.sizes import WHOLE, Size
from .._gpu.machine import Machine
from .._schedulers.base import Assignment, Rank
from ..errors import InvalidRequestError, NoGpuError, ReselectionError
from . import guards
from .pin import LEASE_VARIABLE


class Claim(NamedTuple):
    """A resolved request. Its size, count and devices replace those that were asked for."""

    request: Request
    size: Size = WHOLE
    count: int = 1  # type: ignore[assignment]
    devices: tuple[int | str, ...] | None = None
    inherited: Lease | None = None
    #: For a rank, all of the job's GPUs. They stay visible, or NCCL would lose its fast paths.
    job: Sequence[Card] = ()
    #: For a rank, its own GPU.
    own: Card | None = None

    def __str__(self) -> str:
        return describe(self.size, self.count)


@contextmanager
def scheduled(machine: Machine, request: Request) -> Iterator[Assignment | None]:
    """Gives the scheduler's decision, if there is one. Errors in the block gain its advice."""
    given = _schedulers.assignment(machine.cards, request.count, simulated=machine.simulated)
    try:
        yield given
    except (InvalidRequestError, NoGpuError, ReselectionError) as error:
        if given and given.reselection_fix and isinstance(error, ReselectionError):
            error.fix = given.reselection_fix
        elif given:
            error.fix = f"{error.fix} {given.advice}".lstrip()
        raise


def resolve(request: Request, machine: Machine, given: Assignment | None) -> Claim:
    """The claim of a process that has no session."""
    lease_id, rank = os.environ.get(LEASE_VARIABLE), _schedulers.rank()
    size = request.size
    if size is None and given and lease_id is None:
        if given.needs_mem:
            raise InvalidRequestError(given.needs_mem, fix="Give `mem`.")
        size = Size(share=given.share)
    claim = within_assignment(request, size or WHOLE, machine, given)

    leases = machine.ledger.read(machine.uuids).leases if lease_id else ()
    parent = next((lease for lease in leases if lease.id == lease_id and lease.holder), None)
    if parent and rank:
        job = [c for c in machine.bound() or machine.inherited() if c.uuid in parent.parts]
        if job:
            return _for_rank(claim, machine, rank, parent, job)
    if rank and rank.peers > 1:
        console.warn(
            "Each rank is claiming a GPU for itself, as cuda:0. They may share a card or wait for "
            f"each other: start the job with `gpusession run --count {rank.peers} -- torchrun ...`."
        )
    if parent and claim.count > len(parent.parts):
        raise NoGpuError(
            f"This process asks for {claim}, under a lease of only {len(parent.parts)}.",
            fix="Give that lease more, as with `gpusession run --count`.",
        )
    return claim._replace(inherited=parent)


def within_assignment(
    request: Request, size: Size, machine: Machine, given: Assignment | None
) -> Claim:
    """The request on the scheduler's GPUs. It raises if it is for more than the scheduler gave."""
    claim = Claim(request, size, request.count, request.devices)
    if given and given.cards:
        asked = request.devices and visibility.requested(request.devices, machine.cards)
        uuids = tuple(card.uuid for card in given.cards if not asked or card in asked)
        if not uuids:
            raise NoGpuError(f"devices={list(request.devices or ())} are not this task's GPUs.")
        claim = Claim(request, size, len(uuids) if request.count == 1 else request.count, uuids)
    largest = max((card.memory or 0 for card in machine.cards), default=0)
    share = size.share or (size.nbytes or 0) / (largest or 2**63)
    if given and given.most < 1 and share > given.most + 1e-6:
        raise NoGpuError(f"{claim} is more than this job's {given.most:.0%} of one.")
    return claim


def _for_rank(
    claim: Claim, machine: Machine, rank: Rank, parent: Lease, job: Sequence[Card]
) -> Claim:
    guards.same_gpus(machine, claim.count, None, job)
    own, gpus = job[rank.local % len(job)], len(parent.parts)
    sharers = len(range(rank.local % gpus, rank.peers, gpus))
    size = claim.size
    if size.whole and sharers > 1:  # All of it would leave the others waiting for ever.
        size = Size(nbytes=parent.parts[own.uuid].budget // sharers)
    elif sharers > 1 and not _fit_together(size, sharers, parent, own):
        raise NoGpuError(
            f"{sharers} ranks share GPU {own.index}, and the job's lease cannot give each {size}.",
            fix="Leave `mem` out in the ranks to divide the lease, or give the job more.",
        )
    return claim._replace(size=size, count=1, inherited=parent, job=job, own=own)


def _fit_together(size: Size, sharers: int, parent: Lease, card: Card) -> bool:
    budget = parent.parts[card.uuid].budget
    if size.share is None:
        return (size.nbytes or 0) * sharers <= budget
    whole = 1 if parent.size.whole else parent.size.share or budget / (card.memory or budget)
    return size.share * sharers <= whole + 1e-6
