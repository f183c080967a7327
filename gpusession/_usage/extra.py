"""The packages of the extra ``monitor``, which only the metrics and the page need."""

import importlib

from ..errors import GpuSessionError


def require(module: str, option: str) -> None:
    """Raise an error that says what to install, unless *module* can be imported."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise GpuSessionError(
            f"{option} needs {module}, which cannot be imported: {error}.",
            fix="Install gpusession with its extra `monitor`. In a clone: pip install '.[monitor]'",
        ) from None
