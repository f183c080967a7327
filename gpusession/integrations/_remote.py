"""Objects that stay in the launcher, and that a task uses as if they were its own."""

import os
import pickle
import socket
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from .._claim.process import PROCESS
from .._executor.sending.picklers import ResultPickler, TaskPickler
from .._os.channel import Channel
from ..errors import GpuSessionError


@dataclass
class Pickled:
    data: bytes


class Remote:
    """In the task: an object of the launcher's, or one of its methods."""

    _channel: ClassVar[Channel | None] = None
    _pid: ClassVar[int | None] = None
    _lock = threading.RLock()

    def __init__(self, *path: str) -> None:
        self._path = path

    @staticmethod
    def connect(address: str) -> Channel:
        with socket.socket(getattr(socket, "AF_UNIX")) as connection:  # noqa: B009
            connection.setblocking(True)
            connection.connect(address)
            Remote._channel, Remote._pid = Channel(connection.detach()), os.getpid()
        return Remote._channel

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_path":
            raise AttributeError(name)
        return self._ask((*self._path, name), None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ask(self._path, (args, kwargs))

    def __deepcopy__(self, memo: object = None) -> "Remote":
        return self

    __copy__ = __deepcopy__

    def _ask(self, path: tuple[str, ...], call: object) -> Any:
        answer = None
        if Remote._channel and Remote._pid == os.getpid():
            with Remote._lock:
                Remote._channel.send(Pickled(dumps_for_launcher((path, call))))
                answer = Remote._channel.receive()
        if not isinstance(answer, Pickled):
            raise GpuSessionError(
                f"{'.'.join(path)} can be used only in the task's own process, while it runs."
            )
        succeeded, value = pickle.loads(answer.data)
        if not succeeded:
            raise value
        return value


def dumps(thing: Any, staying: Mapping[str, Any]) -> bytes:
    """Pickle *thing*, with a `Remote` in the place of each object that is *staying*."""
    names = {id(value): name for name, value in staying.items()}

    class Pickler(TaskPickler):
        def reducer_override(self, part: Any) -> Any:
            if id(part) in names:
                return Remote, (names[id(part)],)
            return super().reducer_override(part)

    return Pickler.dumps(thing, "the value")


def dumps_for_launcher(thing: Any) -> bytes:
    """An array would start CUDA in the launcher, which would then stand in its own tasks' way."""
    adapters = PROCESS.pin.caps.imported()

    class Pickler(ResultPickler):
        def reducer_override(self, part: Any) -> Any:
            for adapter in adapters:
                if (copy := adapter.on_host(part)) is not None:
                    return _itself, (copy,)
            return super().reducer_override(part)

    return Pickler.dumps(thing, "the value")


def _itself(thing: Any) -> Any:
    return thing


def answer(question: Pickled, staying: Mapping[str, Any]) -> Pickled:
    """In the launcher: do what a `Remote` has asked for."""
    try:
        path, call = pickle.loads(question.data)
        value: Callable[..., Any] = staying[path[0]]
        for name in path[1:]:
            value = getattr(value, name)
        if call:
            value = value(*call[0], **call[1])
        elif callable(value):
            value = Remote(*path)
        return Pickled(dumps((True, value), staying))
    except Exception as error:
        return Pickled(dumps((False, error), staying))
