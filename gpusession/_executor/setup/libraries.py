"""The global settings of the frameworks and other libraries. None is imported only to be set."""

import functools
import sys
from typing import Any, Protocol

from ..._caps.import_hook import ImportHook, real_module
from ..._claim.process import PROCESS

Preferences = dict[str, dict[str, Any]]


class _Library(Protocol):
    def preferences(self) -> dict[str, Any]: ...

    def set_preference(self, name: str, value: Any) -> None: ...


class _NumPy:
    def preferences(self) -> dict[str, Any]:
        numpy = sys.modules["numpy"]
        # A function that is called for an error, or that formats a value, is not plain data.
        errors = {kind: how for kind, how in numpy.geterr().items() if how not in ("call", "log")}
        printing = numpy.get_printoptions()
        return {
            "seterr": errors,
            "set_printoptions": {k: v for k, v in printing.items() if isinstance(v, (int, str))},
        }

    def set_preference(self, name: str, value: Any) -> None:
        getattr(sys.modules["numpy"], name)(**value)


class _Keras:
    def preferences(self) -> dict[str, Any]:
        config = getattr(sys.modules["keras"], "config", None)
        if config is None:  # It came with Keras 3.
            return {}
        names = "epsilon", "floatx", "image_data_format"
        found = {name: getattr(config, name)() for name in names}
        return {**found, "dtype_policy": config.dtype_policy().name}

    def set_preference(self, name: str, value: Any) -> None:
        getattr(sys.modules["keras"].config, f"set_{name}")(value)


class _Transformers:
    """Its verbosity is the level of a logger, and so travels with the others."""

    MODULE = "transformers.utils.logging"

    def preferences(self) -> dict[str, Any]:
        return {"progress_bar": sys.modules[self.MODULE].is_progress_bar_enabled()}

    def set_preference(self, name: str, value: Any) -> None:
        verb = "enable" if value else "disable"
        getattr(sys.modules[self.MODULE], f"{verb}_{name}")()


def imported_frameworks() -> list[str]:
    """Returns those that could be preloaded."""
    adapters = PROCESS.pin.caps.adapters
    return [name for name in adapters if adapters[name].can_preload and real_module(name)]


def _libraries() -> dict[str, _Library]:
    return {
        **PROCESS.pin.caps.adapters,
        "numpy": _NumPy(),
        "keras": _Keras(),
        _Transformers.MODULE: _Transformers(),
    }


def of_caller() -> Preferences:
    return {name: each.preferences() for name, each in _libraries().items() if real_module(name)}


def adopt(preferences: Preferences) -> None:
    """Applies them now, or else as soon as their library is imported."""
    adopt_for_imported(preferences)
    later = {
        name: functools.partial(adopt_for_imported, {name: wanted})
        for name, wanted in preferences.items()
        if not real_module(name)
    }
    ImportHook(later).install()


def adopt_for_imported(preferences: Preferences) -> None:
    for name in filter(real_module, preferences):
        library = _libraries()[name]
        present = library.preferences()
        for setting, value in preferences[name].items():
            if value != present.get(setting):
                library.set_preference(setting, value)
                present = library.preferences()  # One setting can change others.
