"""Claim room on a shared NVIDIA GPU, pin the process to it, and cap its frameworks."""

from __future__ import annotations

# For its fork hook: only the parent can tell that a child is forked from a running CUDA.
from ._host import driver as _driver  # noqa: F401
from .errors import (
    AcquireTimeoutError,
    GpuSessionError,
    GpuSessionWarning,
    IncompatibleError,
    InvalidRequestError,
    LedgerError,
    NoGpuError,
    ReselectionError,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._explain import explain
    from ._session import Session, acquire, current
    from ._status import status
    from .integrations._executor import Executor

__version__ = "0.1.0"

__all__ = [
    "AcquireTimeoutError",
    "Executor",
    "GpuSessionError",
    "GpuSessionWarning",
    "IncompatibleError",
    "InvalidRequestError",
    "LedgerError",
    "NoGpuError",
    "ReselectionError",
    "Session",
    "acquire",
    "current",
    "explain",
    "status",
]

_HOMES = {
    "Executor": ".integrations._executor",
    "Session": "._session",
    "acquire": "._session",
    "current": "._session",
    "explain": "._explain",
    "status": "._status",
}

if not TYPE_CHECKING:  # Hidden, so that type checkers still report a misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        value = globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
