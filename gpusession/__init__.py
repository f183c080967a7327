"""Claim room on a shared NVIDIA GPU, pin the process to it, and cap its frameworks."""

from __future__ import annotations

# Only the parent can tell that a child is forked from a running CUDA, so this hook cannot wait.
from ._claim import forks as _forks  # noqa: F401

TYPE_CHECKING = False  # Importing typing would cost more than the rest of `import gpusession`.
if TYPE_CHECKING:
    from ._executor.executor import Executor as Executor
    from ._explain import Cause as Cause, explain as explain
    from ._figures import Gpu as Gpu, Usage as Usage
    from ._policy.report import (
        PolicyStatus as PolicyStatus,
        ReservationStatus as ReservationStatus,
    )
    from ._session import Session as Session, acquire as acquire, current as current
    from ._status import (
        GpuStatus as GpuStatus,
        LeaseStatus as LeaseStatus,
        Outsider as Outsider,
        Status as Status,
        WaiterStatus as WaiterStatus,
    )
    from ._status.reading import status as status
    from .errors import (
        AcquireTimeoutError as AcquireTimeoutError,
        GpuSessionError as GpuSessionError,
        GpuSessionWarning as GpuSessionWarning,
        IncompatibleError as IncompatibleError,
        InvalidRequestError as InvalidRequestError,
        LedgerError as LedgerError,
        NoGpuError as NoGpuError,
        Reason as Reason,
        ReselectionError as ReselectionError,
        TaskTimeoutError as TaskTimeoutError,
    )

__version__ = "0.2.0"

#: Each module is imported when one of its names is first used.
_NAMES = {
    "._session": "acquire current Session",
    "._figures": "Gpu Usage",
    "._executor.executor": "Executor",
    "._status": "Status GpuStatus LeaseStatus Outsider WaiterStatus",
    "._policy.report": "PolicyStatus ReservationStatus",
    "._status.reading": "status",
    "._explain": "explain Cause",
    ".errors": "GpuSessionError AcquireTimeoutError IncompatibleError InvalidRequestError "
    "LedgerError NoGpuError ReselectionError TaskTimeoutError GpuSessionWarning Reason",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:  # Hidden, so that type checkers still report a misspelt name.
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name == "errors":
            return import_module(".errors", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
        return value


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
