"""The note on a GPU error that leaves a ``with`` block."""

from __future__ import annotations

import re
import sys
from typing import TYPE_CHECKING

from .._caps import console
from .._core.model import Card
from .._core.sizes import MiB, allowance, show
from ..errors import GpuSessionError
from .lease import HeldLease

if TYPE_CHECKING:
    from .._explain import Cause

_PREFIX = "gpusession: "
#: Most errors have nothing to do with the GPU, and should not pay for loading the rules.
_SUSPECT = (
    r"(?i)cuda|cublas|cudnn|cusolver|cufft|nccl|gpu|out.?of.?memory|resource.?exhausted|\boom\b"
    r"|shared memory|bus error"
)


def likely_cause(error: BaseException, lease: HeldLease) -> Cause | None:
    """Diagnose an error from its text and the card's memory. Return None if it is no GPU error."""
    if not isinstance(error, Exception) or isinstance(error, GpuSessionError):
        return None
    if not re.search(_SUSPECT, f"{type(error).__name__} {error} {error.__cause__}"):
        return None
    from .._explain import explain

    causes = explain(error)
    if not causes or causes[0].cause not in ("own_out_of_memory", "gpu_contention"):
        return next(iter(causes), None)
    # One message can mean either of these, and unlike a log we can look.
    _, budget, used, free = _figures(lease)
    if used is not None and used > budget - allowance(budget):
        seen = "own_out_of_memory"
    else:
        seen = "gpu_contention" if free is not None and free < 512 * MiB else ""
    return next((cause for cause in causes if cause.cause == seen), causes[0])


def annotate(error: BaseException, lease: HeldLease) -> None:
    """Add a note to a GPU error, with the job's figures and the likely cause."""
    notes = getattr(error, "__notes__", [])
    if any(note.startswith(_PREFIX) for note in notes):  # An inner block has done it.
        return
    if (likely := likely_cause(error, lease)) is None:
        return
    card, budget, used, free = _figures(lease)
    use = "an unknown amount" if used is None else show(used)
    note = f"{_PREFIX}this job uses {use} of its {show(budget)} budget on GPU {card.index}"
    if free is not None:
        note += f", which has {show(free)} free"
    note += f".\nLikely cause: {likely.cause}. {likely.fix}"
    error.__notes__ = [*notes, note]
    if sys.version_info < (3, 11):  # Its tracebacks do not show notes.
        console.write(f"{note}\n")


def _figures(lease: HeldLease) -> tuple[Card, int, int | None, int | None]:
    """Return the busiest of the lease's cards, with the budget, use and free memory there."""
    uses = lease.meter.read(lease.record)
    card = max(lease.cards, key=lambda card: uses[card.uuid] or 0)
    reading = lease.machine.gpus.read(card)
    free = reading and reading.capacity - reading.used
    return card, lease.record.parts[card.uuid].budget, uses[card.uuid], free
