"""The error for an object that cannot be sent. It says where the object is, and what to do."""

import functools
import pickle
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ...errors import GpuSessionError

#: The search for an object's name gives up after this many others.
_MOST_VISITED = 200_000

TO_TASK = (
    "Create it inside the task, or in the Executor's initializer. For a queue, a lock or a value "
    "that tasks share, use multiprocessing.Manager()."
)
FROM_TASK = "Return plain data in its place, or save it to a file and return the path."


class UnsendableError(GpuSessionError, pickle.PicklingError, TypeError):
    """It is also each of the errors that `pickle` raises for such an object."""


def refusal(culprit: object, root: object, name: str, cause: Exception, fix: str) -> Exception:
    """*culprit* is what failed to pickle, somewhere inside *root*, which is known as *name*."""
    kind = f"{type(culprit).__module__}.{type(culprit).__qualname__}".removeprefix("builtins.")
    place = _place_of(culprit, root, name)
    return UnsendableError(
        f"Cannot pickle {place} ({kind}) to send it to another process: {str(cause).rstrip('.')}.",
        fix=fix,
    )


def _place_of(culprit: object, root: object, name: str) -> str:
    """A place is a template, in which the attributes and items that lead further are filled in."""
    queue = deque([(root, name + "{}", "")])
    seen = {id(root): root}
    while queue and len(seen) < _MOST_VISITED:
        thing, origin, path = queue.popleft()
        if thing is culprit:
            return path.join(origin.rsplit("{}", 1))
        with suppress(Exception):  # Looking into an object can run the user's code.
            found = [(part, place, "") for place, part in _variables(thing)]
            found += [(part, origin, path + step) for step, part in islice(_parts(thing), 10_000)]
            for entry in found:
                if id(entry[0]) not in seen:
                    seen[id(entry[0])] = entry[0]
                    queue.append(entry)
    return f"a part of {name}"


def _variables(function: object) -> Iterator[tuple[str, object]]:
    if not isinstance(function, FunctionType):
        return
    user = f"{function.__qualname__}()"
    if function.__module__ == "__main__" or "<" in function.__qualname__:
        for name in global_names(function.__code__):
            if name in function.__globals__:
                yield f"the global {name}{{}} that {user} uses", function.__globals__[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            yield f"the variable {name}{{}} that {user} uses", cell.cell_contents
    for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        yield f"a default{{}} of {user}", default


def global_names(code: CodeType) -> Iterator[str]:
    """Yields the names of attributes too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from global_names(constant)


def _parts(thing: Any) -> Iterator[tuple[str, object]]:
    if isinstance(thing, Mapping):
        yield from ((f"[{key!r}]", value) for key, value in thing.items())
    elif isinstance(thing, (list, tuple, set, frozenset, deque)):
        yield from ((f"[{index}]", value) for index, value in enumerate(thing))
    elif isinstance(thing, functools.partial):
        yield from ((f".{name}", getattr(thing, name)) for name in ("func", "args", "keywords"))
    elif isinstance(thing, (MethodType, classmethod, staticmethod)):
        yield "", thing.__func__
        yield ".__self__", getattr(thing, "__self__", None)
    is_imported = isinstance(thing, type) and thing.__module__ != "__main__"
    if not is_imported and not isinstance(thing, ModuleType):
        yield from ((f".{name}", value) for name, value in getattr(thing, "__dict__", {}).items())
        yield "", type(thing)
