"""What a request means here, given the scheduler, the launcher and any inherited lease."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from .. import _schedulers
from .._caps import console
from .._core import accounting, placement, visibility
from .._core.model import Card, Lease, Limit, Want
from .._core.request import Request, describe
from .._core.sizes import WHOLE, Size
from .._gpu.machine import Machine
from .._os import processes
from .._schedulers.base import Assignment, Rank
from ..errors import InvalidRequestError, NoGpuError, ReselectionError
from . import guards
from .pin import LEASE_VARIABLE, unpinned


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
    limits: tuple[Limit, ...] = ()
    #: What to say at the grant, such as why a scheduler leaves it less than a whole GPU.
    note: str = ""
    slack: int = 0

    def __str__(self) -> str:
        return describe(self.size, self.count)


@contextmanager
def scheduled(machine: Machine, request: Request) -> Iterator[Assignment | None]:
    """Yield the scheduler's decision, if there is one. Errors in the block gain its advice."""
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
    """Work out the claim of a process that has no session."""
    lease_id, rank = os.environ.get(LEASE_VARIABLE), _schedulers.rank()
    leases = machine.ledger.read(machine.uuids).leases if lease_id else ()
    parent = next((lease for lease in leases if lease.id == lease_id and lease.holder), None)
    claim = on_assigned_gpus(request, machine, given)
    if not machine.simulated and _schedulers.present():
        limits = _schedulers.limits(machine.cards, unpinned(os.environ))
        claim = claim._replace(limits=limits)

    if parent and rank:
        job = [c for c in machine.bound() or machine.inherited() if c.uuid in parent.parts]
        if job:
            return _for_rank(claim, machine, rank, parent, job)
    if given and given.task and (task := _for_task(claim, machine, given.task, parent)):
        return task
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
    if parent:
        return claim._replace(inherited=parent)
    if request.size is None:
        check_size_is_known(given)
    elif given and given.needs_mem:
        return claim._replace(note=f"`mem` cannot be checked. {given.needs_mem}")
    if request.size is None and (claim.limits or (given and given.share)):
        return _as_given(claim, machine, given or Assignment(""))
    return claim


def check_size_is_known(given: Assignment | None) -> None:
    """Raise if the scheduler has given a part of a GPU whose size cannot be found out."""
    if given and given.needs_mem:
        raise InvalidRequestError(given.needs_mem, fix="Give `mem`.")


def on_assigned_gpus(request: Request, machine: Machine, given: Assignment | None) -> Claim:
    """Narrow the request to the GPUs that the scheduler has named, if it has named any."""
    claim = Claim(request, request.size or WHOLE, request.count, request.devices)
    if not (given and given.cards):
        return claim
    asked = request.devices and visibility.requested(request.devices, machine.cards)
    uuids = tuple(card.uuid for card in given.cards if not asked or card in asked)
    if not uuids:
        raise NoGpuError(f"devices={list(request.devices or ())} are not this task's GPUs.")
    return claim._replace(count=len(uuids) if request.count == 1 else request.count, devices=uuids)


def all_there_is(claim: Claim, machine: Machine, cards: Sequence[Card]) -> Size:
    """Return what a whole GPU means under the claim's limits, and say so if it is less."""
    limit = _deciding_limit(claim, machine, cards)
    if limit:
        console.say(f"{limit}, so that is what it gets.")
    return limit.size if limit else WHOLE


def _as_given(claim: Claim, machine: Machine, given: Assignment) -> Claim:
    """Size a claim that has no ``mem`` as its own part of what the scheduler has given."""
    cards = machine.bound() or machine.inherited()
    if claim.devices:
        cards = [c for c in visibility.requested(claim.devices, machine.cards) if c in cards]
    limit, part = _deciding_limit(claim, machine, cards), given.share or 1
    if limit is None:
        size = Size(share=given.share)
    elif limit.size.nbytes:
        size = Size(nbytes=int(limit.size.nbytes * part))
    else:
        size = Size(share=(limit.size.share or 1) * part)
    why = " and ".join(filter(None, [limit and str(limit), given.why_shared]))
    return claim._replace(size=size, note=why and f"this process gets {size}, since {why}.")


def _deciding_limit(claim: Claim, machine: Machine, cards: Sequence[Card]) -> Limit | None:
    """Find the limit that sets the most that can be had on `count` of the cards at once."""
    if not claim.limits:
        return None
    uuids = tuple(card.uuid for card in cards)
    rooms = accounting.rooms(machine.glance(uuids)[0])
    want, found = Want(WHOLE, claim.count, uuids, limits=claim.limits), []
    for room in (rooms[uuid] for uuid in uuids if uuid in rooms):
        limit = next(iter(placement.limits_on(room, want)), None)
        most, whole = (placement.nominal(room, s) for s in (limit.size if limit else WHOLE, WHOLE))
        found.append((most, limit) if most < whole else (whole, None))
    if not found:
        return None
    largest = sorted(found, key=lambda pair: -pair[0])[: claim.count]
    _, deciding = largest[-1]
    return deciding


def _for_task(claim: Claim, machine: Machine, task: Rank, parent: Lease | None) -> Claim | None:
    """Treat one of several tasks as a rank, if it asks for all of their GPUs.

    It needs to see them all, but fills only its own. Returns None for any other request.
    """
    if claim.request.size or claim.limits or not 1 < claim.count <= task.peers:
        return None
    job = machine.bound() or machine.inherited()
    if len(job) != claim.count:
        return None
    own, sharers = job[task.local % len(job)], _sharers(task, len(job))
    if parent and set(parent.parts) != {own.uuid}:
        # Under `run -- srun`, the tasks share a lease whose holder is not among their ancestors.
        is_shared = parent.holder and not processes.descends_from(parent.holder.pid)
        covers = all(card.uuid in parent.parts for card in job)
        return _for_rank(claim, machine, task, parent, job) if is_shared and covers else None
    guards.same_gpus(machine, claim.count, claim.devices, job)
    # A whole GPU would wait for the contexts that other ranks have made there. A share shrinks.
    size = WHOLE if parent else Size(share=1 / sharers)
    note = f"this task is rank {task.local} of {task.peers}, and may fill only GPU {own.index}."
    if sharers > 1:
        note += f" It gets {size}, since {sharers} tasks share that one."
    return claim._replace(
        size=size,
        count=1,
        inherited=parent,
        job=job,
        own=own,
        note="" if parent else note,
        slack=(task.peers - 1) * placement.IDLE_CONTEXT,
    )


def _sharers(rank: Rank, gpus: int) -> int:
    """Count the ranks on this rank's GPU, itself included."""
    return len(range(rank.local % gpus, rank.peers, gpus))


def _for_rank(
    claim: Claim, machine: Machine, rank: Rank, parent: Lease, job: Sequence[Card]
) -> Claim:
    """Claim a rank's part of its job's lease, on the rank's own GPU."""
    guards.same_gpus(machine, claim.count, None, job)
    own, sharers = job[rank.local % len(job)], _sharers(rank, len(parent.parts))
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
