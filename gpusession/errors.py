"""The errors that gpusession raises, and its class of warnings."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Reason(NamedTuple):
    """Why one GPU was passed over."""

    index: int  # type: ignore[assignment]
    uuid: str
    cause: str
    detail: str

    def __str__(self) -> str:
        mig = f" ({self.uuid[:12]})" if self.uuid.startswith("MIG-") else ""
        return f"GPU {self.index}{mig}: {self.detail}"


Reason.__module__ = "gpusession._core.model"  # Every release looks for it there in a pickle.


class GpuSessionError(Exception):
    """The base of every error that gpusession raises.

    Attributes:
        problem: What was asked, and what went wrong.
        reasons: Why each GPU was passed over: ``index``, ``uuid``, ``cause`` and ``detail``.
        fix: What to do about it.
    """

    def __init__(self, problem: str, reasons: Iterable[Reason] = (), fix: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.reasons = tuple(reasons)
        self.fix = fix

    def __str__(self) -> str:
        if not self.reasons:
            return f"{self.problem} {self.fix}".rstrip()
        reasons = [f"  {reason}" for reason in self.reasons]
        return "\n".join([self.problem, *reasons, self.fix]).rstrip()

    def __reduce__(self) -> tuple[object, ...]:
        # OSError, a base of AcquireTimeoutError, would read three arguments as errno and path.
        return type(self), (self.problem,), self.__dict__


class InvalidRequestError(GpuSessionError, ValueError):
    """An argument or an environment setting makes no sense."""


class NoGpuError(GpuSessionError):
    """There is no usable driver, or the request can never fit on this machine."""


class AcquireTimeoutError(GpuSessionError, TimeoutError):
    """There was no room in time."""


class TaskTimeoutError(GpuSessionError, TimeoutError):
    """A task of an `Executor` was ended because it ran for longer than ``max_time``."""


class ReselectionError(GpuSessionError):
    """The request would move this process to another GPU, which CUDA does not allow."""


class IncompatibleError(GpuSessionError):
    """The framework cannot run on this machine's GPUs or driver."""


class LedgerError(GpuSessionError):
    """The folder that records the leases cannot be used."""


class GpuSessionWarning(RuntimeWarning):
    """The pin or the cap is not in force as asked, or the budget is at risk."""
