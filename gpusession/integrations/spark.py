"""Spark tasks that use a GPU, each in a fresh process.

Spark reuses its Python workers, and a process that has used one GPU cannot move to another.
"""

import functools
import inspect
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar, cast

import cloudpickle

from .. import _schedulers
from .._claim.process import PROCESS
from .._executor.messages import ProcessSettings, Ready
from .._executor.pickling import Packer
from .._executor.worker import Worker
from .._os.channel import Channel, Closed
from .._schedulers.spark import AMOUNT, Spark
from ..errors import GpuSessionError, InvalidRequestError

__all__ = ["task"]

F = TypeVar("F", bound=Callable[..., Any])

#: Class attributes that Spark sets in a worker, and that its task would miss in another process.
_WORKER_STATE = {
    ("pyspark.taskcontext", "TaskContext"): ["_taskContext"],
    ("pyspark.taskcontext", "BarrierTaskContext"): [
        "_taskContext",
        "_conn_info",
        "_port",
        "_secret",
    ],
    ("pyspark", "SparkFiles"): ["_root_directory", "_is_running_on_worker"],
}


def task(function: F) -> F:
    """Run each call of *function* in a fresh process, where `gpusession.acquire` always works.

    There, ``acquire()`` with no ``mem`` takes ``spark.task.resource.gpu.amount`` of the task's GPU.
    Iterators are streamed in and out, so it suits ``mapPartitions`` and pandas UDFs.
    """
    return cast(F, _Task(function))


class _Task:
    """An object, because a function at a module's top would travel by name, without the amount."""

    def __init__(self, function: Callable[..., Any], amount: float | None = None) -> None:
        functools.update_wrapper(self, function)
        self.__signature__ = inspect.signature(function)
        self._function, self._amount = function, amount

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Task, (self._function, self._amount or _drivers_amount())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if sys.platform == "win32":
            raise InvalidRequestError(
                "spark.task does not run on Windows.", fix="Set spark.python.worker.reuse=false."
            )
        exchange = self._exchange(args, kwargs)
        streams, result = next(exchange)
        if streams:
            return exchange
        exchange.close()
        return result

    def _exchange(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Yields whether the result is a stream, with the result if not; and then the stream."""
        sent = [_Pull(n) if isinstance(arg, Iterator) else arg for n, arg in enumerate(args)]
        arguments = self._function, sent, kwargs, self._amount, _state()
        call = Packer(_Pickler).pack(_serve, arguments, {})
        worker, streams = (
            Worker(ProcessSettings.now(PROCESS.pin.environment.without_changes())),
            False,
        )
        worker.begin(None)
        PROCESS.delegate = worker.child.pid
        try:
            while not isinstance(message := worker.receive(), Closed):
                if isinstance(message, Ready):
                    worker.call(call, with_channel=True)
                elif isinstance(message, _Pull):
                    worker.channel.send(_Items(_dumps(_batch(args[message.position]))))
                elif isinstance(message, _Items):
                    if not streams:
                        streams = True
                        yield True, None
                    yield from pickle.loads(message.pickled)
                elif not worker.channel.poll(5):  # It has answered, and a thread keeps it alive.
                    break
        finally:
            worker.end()
        result = worker.outcome()
        if not streams:
            yield False, result


@dataclass
class _Items:
    """A list of a stream's next items. A result that is a stream begins with an empty one."""

    pickled: bytes


@dataclass
class _Pull:
    """Asks for more of an iterator, which stays in Spark's worker."""

    position: int

    def items(self, channel: Channel) -> Iterator[Any]:
        while True:
            channel.send(self)
            answer = channel.receive()
            if not isinstance(answer, _Items):
                raise GpuSessionError(
                    "The task's input cannot be read: Spark's worker has gone, or this is a fork.",
                    fix="Read it in the task's own process.",
                )
            if not (batch := pickle.loads(answer.pickled)):
                return
            yield from batch


def _serve(
    channel: Channel,
    function: Callable[..., Any],
    args: list[Any],
    kwargs: dict[str, Any],
    amount: float | None,
    state: Any,
) -> Any:
    Spark.amount = amount
    for owner, name, value in state:
        setattr(owner, name, value)
    result = function(*(a.items(channel) if isinstance(a, _Pull) else a for a in args), **kwargs)
    if not isinstance(result, Iterator):
        return result
    channel.send(_Items(pickle.dumps([])))
    for item in result:  # One at a time, since a generator may reuse what it has yielded.
        channel.send(_Items(cloudpickle.dumps([item])))
    return None


def _batch(items: Iterator[Any]) -> list[Any]:
    """Many rows, but only one of anything that is a batch already."""
    first = list(islice(items, 1))
    small = first and isinstance(first[0], (int, float, str, tuple)) and not _has_arrays(first[0])
    return first + list(islice(items, 255)) if small else first


def _has_arrays(item: Any) -> bool:
    return isinstance(item, tuple) and any(hasattr(part, "shape") for part in item)


def _state() -> list[tuple[type, str, Any]]:
    found = []
    for (module, name), attributes in _WORKER_STATE.items():
        owner = getattr(sys.modules.get(module), name, None)
        found += [(owner, a, vars(owner)[a]) for a in attributes if owner and a in vars(owner)]
    return found


def _drivers_amount() -> float | None:
    context = getattr(sys.modules.get("pyspark"), "SparkContext", None)
    sessions = getattr(sys.modules.get("pyspark.sql"), "SparkSession", None)
    if context and context._active_spark_context:
        written = context._active_spark_context.getConf().get(AMOUNT)
    else:  # Spark Connect has a session and no context.
        session = sessions and _schedulers.task() is None and sessions.getActiveSession()
        written = session.conf.get(AMOUNT, None) if session else None
    return float(written) if written else None


class _Shared:
    """A broadcast variable's value. The variable itself can be pickled only on the driver."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        if type(thing).__module__.startswith("pyspark"):
            if type(thing).__name__ == "Broadcast":
                return _Shared, (thing.value,)
            if type(thing).__name__ == "Accumulator":
                raise InvalidRequestError(
                    "An accumulator cannot be used inside spark.task: its updates would be lost.",
                    fix="Return the figures, and add them up outside the function.",
                )
        return super().reducer_override(thing)


def _dumps(thing: Any) -> bytes:
    data = io.BytesIO()
    _Pickler(data).dump(thing)
    return data.getvalue()
