"""Global settings of the caller's frameworks. A task never runs the top of the caller's script."""

import importlib
from typing import Any

from .._caps.import_hook import real_module
from .._claim.process import PROCESS

Preferences = dict[str, dict[str, Any]]


def of_caller() -> Preferences:
    """It has a key for each framework that has been imported, and that could be preloaded."""
    adapters = PROCESS.pin.caps.adapters
    return {
        name: adapter.preferences()
        for name, adapter in adapters.items()
        if adapter.can_preload and real_module(name)
    }


def adopt(preferences: Preferences) -> None:
    """In the task."""
    for framework, wanted in preferences.items():
        if wanted:
            importlib.import_module(framework)
            adapter = PROCESS.pin.caps.adapters[framework]
            for name, value in wanted.items():
                if value != adapter.preferences().get(name):
                    adapter.set_preference(name, value)
