"""What a task is known by: to everyone in the ledger, and to its own history."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath
from typing import Any

from .._claim.caller import program_name
from .._core.request import Identity, Request
from .._core.text import LONGEST_LABEL

_LONGEST_ARGUMENT, _MOST_ARGUMENTS = 40, 8


@dataclass
class Alias:
    """A task of an integration. It is labelled and sized as the user's own call would be."""

    run: functools.partial[Any]
    function: Callable[..., Any]
    arguments: object
    #: What tells it from the others in the history.
    title: str = ""

    def __call__(self) -> Any:
        return self.run()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.run,)  # The worker needs nothing else.


def name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))[:LONGEST_LABEL]


def short_arguments(
    function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
) -> str:
    """Returns a call's arguments as they are written, with `...` for each that is not short."""
    if isinstance(function, functools.partial):
        args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
    shown = [_short(value) for value in args[:_MOST_ARGUMENTS]]
    shown += [f"{name}={_short(value)}" for name, value in islice(kwargs.items(), _MOST_ARGUMENTS)]
    return ", ".join(shown)[:LONGEST_LABEL]


def _short(value: Any, *, is_inside: bool = False) -> str:
    """Shows only plain values, since the `repr` of an object may be slow or touch a GPU."""
    text = "..."
    if value is None or type(value) in (bool, complex):
        text = repr(value)
    elif isinstance(value, float):  # NumPy's float64 is one too.
        text = float.__repr__(value)
    elif type(value) is int and value.bit_length() < 128:
        text = repr(value)
    elif type(value) is str or isinstance(value, PurePath):
        text = repr(str(value)[:_LONGEST_ARGUMENT])
    elif type(value) is dict and not is_inside:
        pairs = islice(value.items(), _MOST_ARGUMENTS)
        items = (f"{_short(k, is_inside=True)}: {_short(v, is_inside=True)}" for k, v in pairs)
        return f"{{{', '.join(items)}}}"
    elif type(value) in (list, tuple) and len(value) <= _MOST_ARGUMENTS and not is_inside:
        text = f"[{', '.join(_short(item, is_inside=True) for item in value)}]"
    return text if len(text) <= _LONGEST_ARGUMENT else "..."


def identity_of_call(
    request: Request, folder: str | None, function: Callable[..., Any], arguments: object
) -> Identity:
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    module = getattr(inner, "__module__", None)
    name = getattr(inner, "__qualname__", type(inner).__qualname__)
    job = request.label or (folder, program_name() if module == "__main__" else module, name)
    described: object = None
    with suppress(Exception):  # Looking into an object can run the user's code.
        described = _Outline().of([function, arguments])
    return Identity(repr(job), repr((folder, name, described, request.count)))


class _Outline:
    """Describes arguments in a form that is the same in every process.

    An array counts by its shape. A pickle would not do, since it has a new random number for each
    class of the main script.
    """

    def __init__(self) -> None:
        self._left = 1000

    def of(self, thing: Any, depth: int = 0) -> object:
        self._left -= 1
        if thing is None or isinstance(thing, (bool, int, float, complex, os.PathLike)):
            return repr(thing)
        if isinstance(thing, (str, bytes)):
            return len(thing), thing[:1000]
        if self._left < 0 or depth > 8 or isinstance(thing, (type, type(os))):
            return getattr(thing, "__name__", type(thing).__name__)
        if hasattr(type(thing), "shape"):
            if thing.shape == ():
                return repr(thing)
            return str(thing.shape), str(getattr(thing, "dtype", ""))
        parts = [self.of(part, depth + 1) for part in islice(_parts(thing), 200)]
        if isinstance(thing, (set, frozenset, Mapping)):
            parts.sort(key=repr)
        size = len(thing) if isinstance(thing, (list, tuple, dict)) else None
        return getattr(thing, "__qualname__", type(thing).__name__), size, parts


def _parts(thing: Any) -> Any:
    if isinstance(thing, Mapping):
        return thing.items()
    if isinstance(thing, (list, tuple, set, frozenset, range)):
        return thing
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if hasattr(thing, "__self__"):
        return [thing.__self__]
    if hasattr(thing, "__closure__"):
        return [thing.__defaults__, *(cell.cell_contents for cell in thing.__closure__ or ())]
    slots = [(name, getattr(thing, name, None)) for name in getattr(thing, "__slots__", ())]
    return [*getattr(thing, "__dict__", {}).items(), *slots]
