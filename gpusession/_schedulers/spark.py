"""Reads the GPU addresses of the Spark task that this process is running."""

from collections.abc import Sequence
from typing import Any

from .._caps.import_hook import real_module
from .._core import visibility
from .._core.model import Card
from ..errors import InvalidRequestError, NoGpuError
from . import containers
from .base import Assignment, Scheduler

AMOUNT = "spark.task.resource.gpu.amount"
_REUSE_FIX = (
    "Spark reuses its Python workers. Decorate the function with "
    "gpusession.integrations.spark.task, or set spark.python.worker.reuse=false."
)
_DISCOVERY_FIX = (
    "Check spark.executor.resource.gpu.discoveryScript and spark.worker.resource.gpu."
    "discoveryScript: `gpusession spark-discover` gives addresses that mean the same everywhere."
)


class Spark(Scheduler):
    applies_to_simulation = True
    depth = 1
    #: The task's amount. A worker cannot see it, so `integrations.spark.task` brings it along.
    amount: float | None = None

    def is_present(self) -> bool:
        return _context() is not None

    def task(self) -> object:
        context = _context()
        return context.taskAttemptId() if context else None

    def assignment(self, cards: Sequence[Card], count: int) -> Assignment | None:
        gpus = (_context().resources() or {}).get("gpu")
        if not gpus:
            return None
        return Assignment(
            f"Spark decides this task's GPUs and share: see {AMOUNT}.",
            [_card_at(address, cards) for address in dict.fromkeys(gpus.addresses)],
            share=self.amount if self.amount is not None and self.amount < 1 else None,
            reselection_fix=_REUSE_FIX,
        )


def _context() -> Any:
    module = real_module("pyspark.taskcontext")
    return module.TaskContext.get() if module else None


def _card_at(address: str, cards: Sequence[Card]) -> Card:
    """Return the card that one of Spark's addresses means. Raise if there is not exactly one."""
    try:
        here = visibility.requested([int(address) if address.isdecimal() else address], cards)
    except InvalidRequestError:
        here = []
    candidates = {*here, *_renumbered(address, cards)}
    if len(candidates) == 1:
        return candidates.pop()
    what = "could mean more than one GPU" if here else "is no GPU"
    known = ", ".join(f"{card.index} ({card.uuid[:12]})" for card in cards)
    problem = f"Spark gave this task the address {address!r}, which {what} here: there are {known}."
    raise NoGpuError(problem, fix=_DISCOVERY_FIX)


def _renumbered(address: str, cards: Sequence[Card]) -> list[Card]:
    """Return the card that has this number outside our container, in a list of one or none."""
    import glob

    outside = containers.host_indices()
    if len(outside) == len(cards) and address in outside:
        return [cards[outside.index(address)]]
    # YARN hands out device files, which keep their numbers.
    only_ours = len(cards) == 1 and glob.glob("/dev/nvidia[0-9]*") == [f"/dev/nvidia{address}"]
    return list(cards) if only_ours else []
