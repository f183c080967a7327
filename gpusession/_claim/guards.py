"""A process never changes GPU once CUDA has started in it."""

from collections.abc import Sequence

from .._caps import driver
from .._caps.caps import Caps
from .._core import visibility
from .._core.model import Card
from .._gpu.machine import Machine
from ..errors import IncompatibleError, ReselectionError
from . import forks

Devices = Sequence[int | str] | None


def same_gpus(machine: Machine, count: int, devices: Devices, held: Sequence[Card]) -> None:
    """Raise unless the GPUs that a live session has can serve this request."""
    if count not in (1, len(held)) or not _among(held, devices, machine):
        raise ReselectionError(
            f"This process has a session on {_refusal(held, count, devices)}",
            fix="Release that session first. If it has started CUDA, only a new process (in a "
            "notebook, a restarted kernel) can use other GPUs.",
        )


def bound_gpus(
    machine: Machine, count: int, devices: Devices, bound: Sequence[Card], caps: Caps
) -> None:
    """Raise unless the request is for exactly the GPUs on which CUDA has started."""
    if not _among(bound, devices, machine) or not len(bound) == len(driver.visible()) == count:
        raise ReselectionError(
            f"CUDA has already been started in this process{_by_whom(caps)}, and is bound for good "
            f"to {_refusal(bound, count, devices)}",
            fix="Call acquire() before anything touches CUDA, or use a new process. In a notebook, "
            "restart the kernel.",
        )


def is_of_model(name: str, wanted: Sequence[str]) -> bool:
    """Whether a GPU of this name will do. Any will if no model is *wanted*."""
    if not wanted:
        return True
    from .._core import models

    return models.preference(name, wanted) is not None


def same_model(wanted: Sequence[str], held: Sequence[Card]) -> None:
    """Raise unless every GPU that the process is on has a model that is wanted."""
    for card in held:
        if not is_of_model(card.name, wanted):
            raise ReselectionError(
                f"This process is on GPU {card.index}, whose model is {card.name}. It cannot be "
                f"given model={list(wanted)}.",
                fix="Ask for the model in the first claim, before anything touches CUDA.",
            )


def not_parked() -> None:
    if driver.parked is not None:
        raise IncompatibleError(
            "This session is parked, so it cannot be changed or released.",
            fix="Run this in a cell without %%parked, or restart the kernel.",
        )


def not_forked_after_cuda() -> None:
    if forks.HOOK.forked_after_cuda:
        raise ReselectionError(
            "This process was forked from one that had started CUDA, so CUDA cannot work in it.",
            fix="Start workers with 'spawn', as in multiprocessing.get_context('spawn'), "
            "or fork before anything touches CUDA.",
        )


def pin_holds(chosen: Sequence[Card], caps: Caps) -> None:
    """Raise if another thread has started CUDA on other GPUs while we waited."""
    if driver.started() and driver.visible() != [driver.bare(card.uuid) for card in chosen]:
        raise ReselectionError(
            f"CUDA was started{_by_whom(caps)} while acquire() was choosing a GPU.",
            fix="Call acquire() before starting threads that use the GPU.",
        )


def _among(cards: Sequence[Card], devices: Devices, machine: Machine) -> bool:
    return not devices or set(cards) <= set(visibility.requested(devices, machine.cards))


def _refusal(cards: Sequence[Card], count: int, devices: Devices) -> str:
    among = f" among devices={list(devices)}" if devices else ""
    indices = ", ".join(str(card.index) for card in cards)
    return f"GPU {indices}. It cannot be given count={count}{among}."


def _by_whom(caps: Caps) -> str:
    running = [adapter.title for adapter in caps.running()]
    if running:
        return f" by {' and '.join(running)}"
    suspects = " or ".join(adapter.title for adapter in caps.imported())
    example = "torch.cuda.is_available()" if "PyTorch" in suspects else "listing its devices"
    return f", probably by {suspects} (even {example} does it)" if suspects else ""
