"""Objects of the standard library that scripts keep in globals, and that do not pickle."""

import dataclasses
import functools
import os
import pickle
import threading
import typing
import weakref
from multiprocessing.connection import Connection
from typing import Any

from . import Reduction

_CACHED_FUNCTION = type(functools.cache(int))
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


def reduce_standard_object(thing: Any) -> Reduction | None:
    kind = type(thing)
    if thing is os.environ:
        return getattr, (os, "environ")
    if thing is dataclasses.MISSING:  # Fields are compared with it by identity.
        return getattr, (dataclasses, "MISSING")
    if kind in _LOCKS:
        return _LOCKS[kind], ()
    if kind is threading.local:
        return kind, (), vars(thing), None, None, _set_attributes
    if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return kind, (), None, None, iter(list(thing.items()))
    if kind in (threading.Condition, Connection):
        # It would pickle, and then a queue or an event would silently be connected to nothing.
        raise pickle.PicklingError("it works only in the process that made it")
    return None


def reduce_named_object(thing: Any) -> Reduction | None:
    """For what pickles as its name alone, which is no use if the script defines it."""
    kind = type(thing)
    if kind not in (_CACHED_FUNCTION, typing.NewType):
        return None
    if thing.__module__ != "__main__" and "<locals>" not in thing.__qualname__:
        return None
    if kind is _CACHED_FUNCTION:
        create, arguments = _cached, (thing.__wrapped__, thing.cache_parameters())
    else:
        create, arguments = kind, (thing.__name__, thing.__supertype__)
    attributes = {"__module__": thing.__module__, "__qualname__": thing.__qualname__}
    return create, arguments, attributes, None, None, _set_attributes


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _set_attributes(thing: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(thing, name, value)
