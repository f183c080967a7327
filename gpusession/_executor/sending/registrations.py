"""Classes and functions that the script has registered with JAX or Keras.

The decorator that did so is not run in a task, so the registration travels with the object.
"""

import dataclasses
import importlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from ..._caps.import_hook import real_module
from . import Reduction

#: It is called with the object, once that has arrived.
Registration = Callable[[Any], None]
_JAX_PYTREES = "jax._src.tree_util"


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
    """JAX keeps the names of a node's children out of reach, so they are found again."""
    entry = getattr(real_module(_JAX_PYTREES), "_registry", {}).get(thing)
    if entry is None:
        return None
    flatten = entry.to_iter
    given = inspect.getclosurevars(flatten).nonlocals if inspect.isfunction(flatten) else {}
    if {"data_fields", "meta_fields"} <= given.keys():
        fields = given["data_fields"], given["meta_fields"]
        names = thing.__dataclass_fields__ if dataclasses.is_dataclass(thing) else ()
        dropped = [name for name in names if name not in fields[0] + fields[1]]
        return partial(_register_pytree, "register_dataclass", (*fields, dropped))
    with_keys = given.get("flatten_with_keys", getattr(thing, "tree_flatten_with_keys", None))
    if with_keys:
        functions = with_keys, entry.from_iter, flatten
        return partial(_register_pytree, "register_pytree_with_keys", functions)
    return partial(_register_pytree, "register_pytree_node", (flatten, entry.from_iter))


def _register_pytree(function: str, arguments: tuple[Any, ...], kind: type) -> None:
    pytrees = importlib.import_module(_JAX_PYTREES)
    if kind not in vars(pytrees)["_registry"]:  # A base class may have registered it.
        getattr(pytrees, function)(kind, *arguments)


def _with_keras(thing: Any) -> Registration | None:
    saving = getattr(real_module("keras"), "saving", None)
    if saving is None or not any(thing is known for known in saving.get_custom_objects().values()):
        return None
    package, is_registered, name = saving.get_registered_name(thing).partition(">")
    return partial(_register_serializable, package, name) if is_registered else None


def _register_serializable(package: str, name: str, thing: Any) -> None:
    importlib.import_module("keras").saving.register_keras_serializable(package, name)(thing)
