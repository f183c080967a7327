"""What launchers and schedulers have already decided for this process.

There is one file for each of them, which is imported only where there is a sign of that scheduler.
"""

import os
import sys
from collections.abc import Mapping, Sequence

from .._caps import driver
from .._core import visibility
from .._core.model import Card, Limit
from ..errors import NoGpuError
from .base import Assignment, Rank, Scheduler
from .torchrun import Torchrun


def _candidates() -> list[Scheduler]:
    """List the schedulers of which this process shows a sign."""
    found: list[Scheduler] = []
    if "NVIDIA_VISIBLE_DEVICES" in os.environ:
        from .containers import Container

        found.append(Container())
    if driver.MPS_LIMIT in os.environ:
        from .mps_limit import MpsLimit

        found.append(MpsLimit())
    if "SLURM_JOB_ID" in os.environ:
        from .slurm import Slurm

        found.append(Slurm())
    if "pyspark.taskcontext" in sys.modules:
        from .spark import Spark

        found.append(Spark())
    found.append(Torchrun())  # It has a setting for children even where it is not present.
    return found


def present() -> list[Scheduler]:
    """List the schedulers that this process runs under, the innermost first."""
    found = (scheduler for scheduler in _candidates() if scheduler.is_present())
    return sorted(found, key=lambda scheduler: -scheduler.depth)


def device_manager() -> Scheduler:
    """Return the scheduler that writes ``CUDA_VISIBLE_DEVICES``, or one that decides nothing."""
    return next((s for s in present() if s.manages_devices), Scheduler())


def assignment(cards: Sequence[Card], count: int, *, simulated: bool) -> Assignment | None:
    deciding = (s for s in present() if s.applies_to_simulation or not simulated)
    return next(filter(None, (s.assignment(cards, count) for s in deciding)), None)


def limits(cards: Sequence[Card], outer: Mapping[str, str]) -> tuple[Limit, ...]:
    return tuple(limit for s in present() for limit in s.limits(cards, outer))


def allocation() -> str:
    return next(filter(None, (s.allocation() for s in present())), "")


def rank() -> Rank | None:
    return next(filter(None, (s.rank() for s in present())), None)


def settings() -> dict[str, str | None]:
    return {name: value for s in _candidates() for name, value in s.settings().items()}


def task() -> object:
    return next((task for s in present() if (task := s.task()) is not None), None)


def inherited(cards: Sequence[Card]) -> list[Card]:
    """List the cards that ``CUDA_VISIBLE_DEVICES`` and every scheduler allow, in CUDA's order."""
    permitted = set(cards).intersection(*(s.allowed(cards) for s in present()))
    return [card for card in _listed(cards) if card in permitted]


def why_hidden(card: Card, cards: Sequence[Card]) -> str:
    manager = device_manager()
    hiding = [] if manager.manages_devices else present()
    return next((s for s in hiding if card not in s.allowed(cards)), manager).why_hidden()


def named(bare_uuids: Sequence[str], cards: Sequence[Card]) -> list[Card]:
    """Find the cards that CUDA means by these UUIDs."""
    return [card for uuid in bare_uuids for card in cards if driver.bare(card.uuid) == uuid]


def _listed(cards: Sequence[Card]) -> Sequence[Card]:
    manager = device_manager()
    value = manager.device_list(cards)
    if value is None:
        return cards
    by_index = visibility.uses_indices(value) and not visibility.names_no_gpu(value)
    order = manager.numbering(cards) if by_index else cards
    if order is not None:
        return visibility.visible(value, order)
    seen = driver.ask_a_child()
    if seen is None:
        raise NoGpuError(
            f"It is not certain which GPUs CUDA_VISIBLE_DEVICES={value!r} means on this machine, "
            "and CUDA could not be started to ask.",
            fix="List UUIDs there (see `nvidia-smi -L`), or set CUDA_DEVICE_ORDER=PCI_BUS_ID.",
        )
    return named(seen[0], cards)
