"""Classes and functions that the script has registered with JAX or Keras.

The decorator that did so is not run in a task, so the registration travels with the object.
"""

import gc
import importlib
import inspect
from collections.abc import Callable
from functools import partial
from itertools import pairwise, takewhile
from typing import Any

from ..._caps.import_hook import real_module
from . import Reduction

#: It is called with the object, once that has arrived.
Registration = Callable[[Any], None]


def with_registrations(thing: Any, reduction: Reduction) -> Reduction:
    """Extends the *reduction* of a class or a function that is sent whole."""
    registrations = [found for found in (_with_jax(thing), _with_keras(thing)) if found]
    if not registrations:
        return reduction
    create, arguments, state, _, _, set_state = reduction
    return create, arguments, (set_state, state, registrations), None, None, _set_state


def _set_state(thing: Any, packed: tuple[Callable[..., None], Any, list[Registration]]) -> None:
    set_state, state, registrations = packed
    set_state(thing, state)
    for register in registrations:
        register(thing)


def _with_jax(thing: Any) -> Registration | None:
    parts = _pytree_parts(thing)
    if parts is None:
        return None
    if not parts or isinstance(parts[0], (str, type)):
        fields = list(takewhile(lambda part: isinstance(part, str), parts))
        return partial(_register_pytree, "register_dataclass", _split_fields(thing, fields))
    flatten, unflatten = parts[:2]
    # The registry does not show the function that names a node's children.
    wrapped = inspect.getclosurevars(flatten).nonlocals if inspect.isfunction(flatten) else {}
    with_keys = wrapped.get("flatten_with_keys", getattr(thing, "tree_flatten_with_keys", None))
    if with_keys:
        functions = with_keys, unflatten, flatten
        return partial(_register_pytree, "register_pytree_with_keys", functions)
    return partial(_register_pytree, "register_pytree_node", (flatten, unflatten))


def _pytree_parts(thing: Any) -> list[Any] | None:
    """Returns what follows a class in JAX's registry, or None if it is not there.

    The registry is in C++, and shows its entries only to the garbage collector. An entry is the
    class twice, and then either its two functions or the names of its fields.
    """
    registry = getattr(real_module("jax.tree_util"), "default_registry", None)
    if registry is None or not isinstance(thing, type):
        return None
    entries = gc.get_referents(registry)
    for position, (key, kind) in enumerate(pairwise(entries)):
        if key is thing and kind is thing:
            return entries[position + 2 :]
    return None


def _split_fields(kind: type, fields: list[str]) -> tuple[list[str], list[str], list[str]]:
    """Returns the fields that are data, that are static and that are dropped. Data comes first."""
    blank: object = object.__new__(kind)
    for name in fields:
        object.__setattr__(blank, name, None)
    data, _ = real_module("jax.tree_util").default_registry.flatten_one_level(blank)
    dropped = [name for name in getattr(kind, "__dataclass_fields__", ()) if name not in fields]
    return fields[: len(data)], fields[len(data) :], dropped


def _register_pytree(function: str, arguments: tuple[Any, ...], kind: type) -> None:
    tree_util = importlib.import_module("jax.tree_util")
    if _pytree_parts(kind) is None:  # A base class may have registered it.
        getattr(tree_util, function)(kind, *arguments)


def _with_keras(thing: Any) -> Registration | None:
    saving = getattr(real_module("keras"), "saving", None)
    if saving is None or not any(thing is known for known in saving.get_custom_objects().values()):
        return None
    package, is_registered, name = saving.get_registered_name(thing).partition(">")
    return partial(_register_serializable, package, name) if is_registered else None


def _register_serializable(package: str, name: str, thing: Any) -> None:
    importlib.import_module("keras").saving.register_keras_serializable(package, name)(thing)
