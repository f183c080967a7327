"""The picklers for the way to a task and for the way back."""

import enum
import io
import marshal
import pickle
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from ..._caps import console
from . import Reduction, lookups, refusal, script
from .enums import with_whole_members
from .exceptions import reduce_exception
from .files import reduce_file
from .modules import reduce_if_loaded_by_path, reduce_module
from .registrations import with_registrations
from .standard_library import reduce_named_object, reduce_standard_object


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    _fix: str
    #: If pickling fails, this is the object at which it did.
    _latest: object = None

    @classmethod
    def dumps(cls, thing: object, name: str) -> bytes:
        data = io.BytesIO()
        cls(data, pickle.HIGHEST_PROTOCOL).dump_named(thing, name)
        return data.getvalue()

    def dump_named(self, thing: object, name: str) -> None:
        """*name* is what an error calls *thing*."""
        try:
            self.dump(thing)
        except (MemoryError, Warning):
            raise
        except Exception as error:
            raise refusal.refusal(self._latest, thing, name, error, self._fix) from error

    def reducer_override(self, thing: Any) -> Any:
        self._latest = thing
        return self._reduce(thing) or NotImplemented

    def _reduce(self, thing: Any) -> Reduction | None:
        kind = type(thing)
        if kind is CodeType:  # cloudpickle drops the file's name, which tracebacks and JITs need.
            return marshal.loads, (marshal.dumps(thing),)
        if issubclass(kind, BaseException):
            return None if kind in self.dispatch_table else reduce_exception(thing)
        if issubclass(kind, ModuleType):
            return reduce_if_loaded_by_path(thing) or reduce_module(thing)
        if issubclass(kind, (type, FunctionType)):
            reduction = super().reducer_override(thing)
            if reduction is NotImplemented:
                return reduce_if_loaded_by_path(thing)
            if issubclass(kind, enum.EnumMeta):
                reduction = with_whole_members(thing, reduction)
            return self._by_value(thing, reduction)
        if reduction := reduce_named_object(thing):
            return self._by_value(thing, reduction)
        return reduce_file(thing) or reduce_standard_object(thing)

    def _by_value(self, thing: Any, reduction: Reduction) -> Reduction:
        return reduction


class TaskPickler(_Pickler):
    """For what goes to a task, or from a task to a child of its own."""

    _fix = refusal.TO_TASK

    def _reduce(self, thing: Any) -> Reduction | None:
        kind = type(thing)
        if kind.__name__ == "Trial" and kind.__module__.startswith("optuna."):
            console.warn(
                "This task gets a copy of an Optuna Trial. Unless the study is in a database, "
                "the parameters that it chooses are never recorded. Use "
                "gpusession.integrations.optuna.optimize() instead."
            )
        return super()._reduce(thing)

    def _by_value(self, thing: Any, reduction: Reduction) -> Reduction:
        if len(reduction) == 2:  # A type such as that of None has no state.
            return reduction
        if isinstance(thing, FunctionType):
            _, slots = reduction[2]
            slots["__globals__"].update(self._globals_named_in_text(thing))
        return with_registrations(thing, script.with_place_in_script(thing, reduction))

    def _globals_named_in_text(self, function: FunctionType) -> dict[str, object]:
        """One that cannot be sent is left out, since the function may never ask for it."""
        found = {}
        for name, value in lookups.possible_globals(function):
            with suppress(refusal.UnsendableError):
                _Rehearsal.dumps(value, name)
                found[name] = value
        return found


class _Rehearsal(TaskPickler):
    """Finds out whether something can be sent."""

    def _globals_named_in_text(self, function: FunctionType) -> dict[str, object]:
        return {}


class ResultPickler(_Pickler):
    """For what a task sends back to its launcher."""

    _fix = refusal.FROM_TASK

    def _reduce(self, thing: Any) -> Reduction | None:
        return script.reduce_to_original(thing) or super()._reduce(thing)


def dumps_exception(error: BaseException) -> bytes:
    """An argument or an attribute that cannot be pickled goes as its `repr`."""

    def sendable(part: object) -> object:
        try:
            ResultPickler.dumps(part, "it")
        except refusal.UnsendableError:
            return repr(part)
        return part

    class Pickler(ResultPickler):
        def _reduce(self, thing: Any) -> Reduction | None:
            if issubclass(type(thing), BaseException) and type(thing) not in self.dispatch_table:
                return reduce_exception(thing, sendable)
            return super()._reduce(thing)

    return Pickler.dumps(error, "the exception")
