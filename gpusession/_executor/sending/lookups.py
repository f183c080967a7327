"""Globals that a function reaches through text, as in ``globals()[options.model]``."""

import dis
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType

from . import script

_LOOKUPS = {"globals", "eval", "exec"}
_known: weakref.WeakKeyDictionary[CodeType, bool] = weakref.WeakKeyDictionary()


def possible_globals(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Yields what it may mean: definitions, modules and plain values, but none of the data."""
    if function.__module__ != "__main__" or not _looks_up_text(function.__code__):
        return
    for name, value in function.__globals__.copy().items():
        is_plain = type(value) in (bool, int, float, str, type(None))
        is_code = issubclass(type(value), (type, FunctionType, ModuleType))
        if not name.startswith("_") and (is_plain or is_code or script.is_definition(value)):
            yield name, value


def _looks_up_text(code: CodeType) -> bool:
    """The names alone do not tell, since ``model.eval()`` has one of them too."""
    if code not in _known:
        steps = dis.get_instructions(code) if _LOOKUPS.intersection(code.co_names) else ()
        inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
        here = any(step.opname == "LOAD_GLOBAL" and step.argval in _LOOKUPS for step in steps)
        _known[code] = here or any(map(_looks_up_text, inner))
    return _known[code]
