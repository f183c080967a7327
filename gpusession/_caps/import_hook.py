"""Calls back as soon as a module has been imported, before the importer can use it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def real_module(name: str) -> Any:
    """Return the imported module of this name, or None if there is none or only a test double."""
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    return module if isinstance(spec, ModuleSpec) and spec.has_location else None


class ImportHook:
    """A finder that calls *before* and then a module's callback around the import of it."""

    def __init__(
        self,
        callbacks: Mapping[str, Callable[[], None]],
        before: Callable[[ModuleSpec], None] = lambda spec: None,
    ) -> None:
        self._before = before
        self._callbacks = callbacks
        self._searching: set[str] = set()

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def remove(self) -> None:
        if self in sys.meta_path:
            # A new list: another thread may be halfway through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Other hooks of this kind ask every finder in turn, and so ask us again.
        if name not in self._callbacks or name in self._searching:
            return None
        self._searching.add(name)
        try:
            for finder in list(sys.meta_path):
                find = getattr(finder, "find_spec", None)
                if find is None:
                    continue
                spec: ModuleSpec | None = find(name, path, target)
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec.loader, self._before, self._callbacks[name])  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._searching.discard(name)


class _Loader:
    """Wraps a module's real loader for one import, and leaves no trace of itself in the module."""

    def __init__(
        self, loader: Any, before: Callable[[ModuleSpec], None], callback: Callable[[], None]
    ) -> None:
        self._before = before
        self._loader = loader
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._before(module.__spec__)
        self._loader.exec_module(module)
        self._callback()
