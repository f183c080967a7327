"""A process never changes GPU once CUDA has started in it."""

from __future__ import annotations

from collections.abc import Sequence

from ._adapters.caps import Caps
from ._core import visibility
from ._core.model import Card
from ._core.request import Request
from ._host import driver
from ._host.machine import Machine
from .errors import (
    ReselectionError,
)


def guard_same_gpus(machine: Machine, request: Request, held: Sequence[Card]) -> None:
    asked = visibility.requested(request.devices, machine.cards) if request.devices else held
    if request.count in (1, len(held)) and all(card in asked for card in held):
        return
    raise ReselectionError(
        f"This process has a session on GPU {_indices(held)}. "
        f"It cannot be given {_wanted(request)}.",
        fix="Release that session first. If it has started CUDA, only a new process (in a "
        "notebook, a restarted kernel) can use other GPUs.",
    )


def guard_fork() -> None:
    if driver.forked_after_start():
        raise ReselectionError(
            "This process was forked from one that had started CUDA, so CUDA cannot work in it.",
            fix="Start workers with 'spawn', as in multiprocessing.get_context('spawn'), "
            "or fork before anything touches CUDA.",
        )


def guard_pin(chosen: Sequence[Card], caps: Caps) -> None:
    """After the pin: another thread may have started CUDA while we waited."""
    if driver.started() and driver.visible() != [driver.bare(card.uuid) for card in chosen]:
        raise ReselectionError(
            f"CUDA was started{_by_whom(caps)} while acquire() was choosing a GPU.",
            fix="Call acquire() before starting threads that use the GPU.",
        )


def bound(
    machine: Machine, request: Request, asked: Sequence[Card] | None, caps: Caps
) -> list[Card]:
    seen = named(driver.visible(), machine.cards)
    complete = len(seen) == len(driver.visible()) == request.count
    if complete and (asked is None or all(card in asked for card in seen)):
        return seen
    raise ReselectionError(
        f"CUDA has already been started in this process{_by_whom(caps)}, and is bound for good to "
        f"GPU {_indices(seen)}. It cannot be given {_wanted(request)}.",
        fix="Call acquire() before anything touches CUDA, or use a new process. In a notebook, "
        "restart the kernel.",
    )


def _indices(cards: Sequence[Card]) -> str:
    return ", ".join(str(card.index) for card in cards)


def _wanted(request: Request) -> str:
    among = f" among devices={list(request.devices)}" if request.devices else ""
    return f"count={request.count}{among}"


def _by_whom(caps: Caps) -> str:
    running = [adapter.title for adapter in caps.running()]
    if running:
        return f" by {' and '.join(running)}"
    suspects = " or ".join(adapter.title for adapter in caps.imported())
    example = "torch.cuda.is_available()" if "PyTorch" in suspects else "listing its devices"
    return f", probably by {suspects} (even {example} does it)" if suspects else ""


def named(bare_uuids: Sequence[str], cards: Sequence[Card]) -> list[Card]:
    known = {driver.bare(card.uuid): card for card in cards}
    return [known[uuid] for uuid in bare_uuids if uuid in known]
