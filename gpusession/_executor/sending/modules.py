"""Modules that a plain ``import`` of their name would not bring back."""

import functools
import importlib
import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any

from . import Reduction


def reduce_module(module: ModuleType) -> Reduction | None:
    """cloudpickle knows only plain modules, and ``torch.backends.cudnn`` has a class of its own."""
    if type(module) is ModuleType and sys.modules.get(module.__name__) is module:
        return None
    for name, candidate in sys.modules.copy().items():
        if candidate is module:
            return importlib.import_module, (name,)
    return None


def reduce_if_loaded_by_path(thing: Any) -> Reduction | None:
    """For a module that was loaded from a file of the script's choice, and for what it defines."""
    if type(thing) is ModuleType:
        if sys.modules.get(thing.__name__) is thing and _was_loaded_by_path(thing.__name__):
            parent = sys.modules.get(thing.__name__.rpartition(".")[0])
            return _load, (thing.__name__, thing.__file__, parent)
    elif issubclass(type(thing), (type, FunctionType)) and _was_loaded_by_path(thing.__module__):
        module = sys.modules[thing.__module__]
        name = thing.__qualname__
        if getattr(module, name, None) is thing:
            return getattr, (module, name)
    return None


def _was_loaded_by_path(name: str) -> bool:
    if name == "__main__" or type(module := sys.modules.get(name)) is not ModuleType:
        return False
    spec = vars(module).get("__spec__")
    if spec is None or spec.name != name or type(spec.loader) is not SourceFileLoader:
        return False
    return not _import_finds(name, spec.origin, tuple(sys.path))


@functools.lru_cache(maxsize=4096)
def _import_finds(name: str, file: str, search_path: tuple[str, ...]) -> bool:
    """*search_path* is only a part of the cache's key."""
    parent = name.rpartition(".")[0]
    folders = getattr(sys.modules.get(parent), "__path__", None)
    if parent and (folders is None or _was_loaded_by_path(parent)):
        return False
    for finder in list(sys.meta_path):
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, folders)):
            return spec.origin == file
    return False


def _load(name: str, file: str, parent: ModuleType | None) -> ModuleType:
    """*parent* is an argument so that it is loaded first."""
    if getattr(sys.modules.get(name), "__file__", None) != file:
        loader = SourceFileLoader(name, file)
        spec = importlib.util.spec_from_file_location(name, file, loader=loader)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[name])
    return sys.modules[name]
