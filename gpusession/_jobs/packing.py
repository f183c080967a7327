"""A call, pickled as it is when it is submitted. Calls that have large data in common share it."""

import io
import marshal
import pickle
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import cloudpickle

from .._caps import console

_LARGEST_PIECE = 2**20


class Piece:
    def __init__(self, data: bytes) -> None:
        self.data = data


class TaskPickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is CodeType:  # cloudpickle drops the file's name, which tracebacks and JITs need.
            return marshal.loads, (marshal.dumps(thing),)
        if kind.__name__ == "Trial" and kind.__module__.startswith("optuna."):
            console.warn(
                "This task gets a copy of an Optuna Trial. Unless the study is in a database, "
                "the parameters that it chooses are never recorded. Use "
                "gpusession.integrations.optuna.optimize() instead."
            )
        return super().reducer_override(thing)


class Packer:
    """A piece is kept for as long as some packed call has it."""

    def __init__(self, pickler: type[pickle.Pickler] = cloudpickle.CloudPickler) -> None:
        self._pickler = pickler
        self._large: set[object] = set()
        self._by_content: weakref.WeakValueDictionary[bytes, Piece] = weakref.WeakValueDictionary()
        #: The latest piece with each sample. Comparing with it is far quicker than hashing.
        self._by_sample: weakref.WeakValueDictionary[bytes, Piece] = weakref.WeakValueDictionary()

    def pack(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Piece]:
        things: dict[object, Any] = dict([(None, function), *enumerate(args), *kwargs.items()])
        # What was large last time goes first and by itself, so that it is numbered and cut in the
        # same way again. It is one pickler, so an object that is passed twice is still one object.
        large = [place for place in things if place in self._large]
        order = [*large, *(place for place in things if place not in large)]
        pieces = _Sink(self._share)
        pieces.write(pickle.dumps((order, len(args), list(kwargs))))
        pickler = self._pickler(pieces, pickle.HIGHEST_PROTOCOL)
        for place in order:
            before = len(pieces)
            pickler.dump(things[place])
            if sum(len(piece.data) for piece in pieces[before:]) > _LARGEST_PIECE // 16:
                self._large.add(place)
        return pieces

    def _share(self, data: memoryview) -> Piece:
        sample = data[:: len(data) // 256 | 1].tobytes()
        piece = self._by_sample.get(sample)
        if piece is None or len(piece.data) != len(data) or not piece.data.startswith(data):
            content = data.tobytes()
            piece = self._by_sample[sample] = self._by_content.setdefault(content, Piece(content))
        return piece


class _Sink(list[Piece]):
    def __init__(self, share: Callable[[memoryview], Piece]) -> None:
        self._share = share

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        starts = range(0, len(view), _LARGEST_PIECE)
        self.extend(self._share(view[start : start + _LARGEST_PIECE]) for start in starts)


def unpack(packed: bytes) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
    stream = io.BytesIO(packed)
    order, count, names = pickle.load(stream)
    load = pickle.Unpickler(stream).load
    things = {place: load() for place in order}
    return things[None], [things[n] for n in range(count)], {name: things[name] for name in names}
