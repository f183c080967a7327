"""Exceptions that arrive with their own type, text and attributes.

`pickle` calls an exception's class with its ``args``. That fails, or garbles the text, for most
classes that have a constructor of their own. So their constructor is not called.
"""

from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, MemberDescriptorType
from typing import Any

from . import Reduction


def reduce_exception(
    error: BaseException, sendable: Callable[[Any], Any] = lambda part: part
) -> Reduction | None:
    """Each argument and attribute is passed through *sendable*."""
    kind: Any = type(error)
    if any(isinstance(getattr(kind, name), FunctionType) for name in _OWN_PICKLING):
        return None
    base = next(parent for parent in kind.__mro__ if _is_built_in(parent))
    if kind.__reduce__ is not base.__reduce__:  # An extension module has its own way.
        return None
    _, arguments, *state = kind.__reduce__(error)
    attributes = {**(state[0] if state else {}), **_slots(error)}
    return (
        _create,
        (kind, base, tuple(map(sendable, arguments))),
        {name: sendable(value) for name, value in attributes.items()},
        None,
        None,
        _set_attributes,
    )


_OWN_PICKLING = ("__new__", "__reduce__", "__reduce_ex__", "__setstate__")


def _is_built_in(kind: type) -> bool:
    return kind.__module__ == "builtins" and issubclass(kind, BaseException)


def _slots(error: BaseException) -> dict[str, Any]:
    return {
        name: getattr(error, name)
        for kind in type(error).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType) and hasattr(error, name)
    }


def _create(kind: Any, base: Any, arguments: tuple[Any, ...]) -> Any:
    error = kind.__new__(kind, *arguments)
    with suppress(TypeError):  # The class has never called it with these.
        base.__init__(error, *arguments)
    return error


def _set_attributes(error: BaseException, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(error, name, value)  # A frozen dataclass refuses `setattr`.
