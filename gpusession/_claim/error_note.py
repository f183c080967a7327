"""The note on a GPU error that leaves a ``with`` block."""

import re
import sys

from .._caps import console
from .._core.sizes import MiB, allowance, show
from ..errors import GpuSessionError
from .lease import HeldLease

_PREFIX = "gpusession: "
#: Most errors have nothing to do with the GPU, and should not pay for loading the rules.
_SUSPECT = (
    r"(?i)cuda|cublas|cudnn|cusolver|cufft|nccl|gpu|out.?of.?memory|resource.?exhausted|\boom\b"
)


def annotate(error: BaseException, lease: HeldLease) -> None:
    notes = getattr(error, "__notes__", [])
    if not isinstance(error, Exception) or isinstance(error, GpuSessionError):
        return
    if any(note.startswith(_PREFIX) for note in notes):  # An inner block has done it.
        return
    if not re.search(_SUSPECT, f"{type(error).__name__} {error} {error.__cause__}"):
        return
    from .._explain import explain

    causes = explain(error)
    if not causes:
        return
    uses = lease.meter.read(lease.record)
    card = max(lease.cards, key=lambda card: uses[card.uuid] or 0)
    budget, used = lease.record.parts[card.uuid].budget, uses[card.uuid]
    reading = lease.machine.gpus.read(card)
    free = reading and reading.capacity - reading.used
    # One message can mean either of these, and unlike a log we can look.
    at_the_cap = used is not None and used > budget - allowance(budget)
    seen = (
        "own_out_of_memory"
        if at_the_cap
        else "gpu_contention"
        if free is not None and free < 512 * MiB
        else None
    )
    memory = causes[0].cause in ("own_out_of_memory", "gpu_contention")
    likely = next((cause for cause in causes if memory and cause.cause == seen), causes[0])
    use = "an unknown amount" if used is None else show(used)
    note = (
        f"{_PREFIX}this job uses {use} of its {show(budget)} budget on GPU {card.index}"
        + ("" if free is None else f", which has {show(free)} free")
        + f".\nLikely cause: {likely.cause}. {likely.fix}"
    )
    error.__notes__ = [*notes, note]
    if sys.version_info < (3, 11):  # Its tracebacks do not show notes.
        console.write(f"{note}\n")
