"""A call, pickled as it is when it is submitted. Calls that have large data in common share it."""

import io
import pickle
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle

from .sending.picklers import TaskPickler

_LARGEST_CHUNK = 2**20


class Chunk:
    def __init__(self, data: bytes) -> None:
        self.data = data


class Packer:
    """Pickles calls in chunks. A chunk is kept for as long as some packed call has it."""

    def __init__(self, pickler: type[pickle.Pickler] = cloudpickle.CloudPickler) -> None:
        self._pickler = pickler
        self._large: set[object] = set()
        self._by_content: weakref.WeakValueDictionary[bytes, Chunk] = weakref.WeakValueDictionary()
        #: The latest chunk with each sample. Comparing with it is far quicker than hashing.
        self._by_sample: weakref.WeakValueDictionary[bytes, Chunk] = weakref.WeakValueDictionary()

    def pack(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Chunk]:
        things: dict[object, Any] = dict([(None, function), *enumerate(args), *kwargs.items()])
        # What was large last time goes first and by itself, so that it is numbered and cut in the
        # same way again. It is one pickler, so an object that is passed twice is still one object.
        large = [place for place in things if place in self._large]
        order = [*large, *(place for place in things if place not in large)]
        chunks = _Sink(self._share)
        chunks.write(pickle.dumps((order, len(args), list(kwargs))))
        pickler = self._pickler(chunks, pickle.HIGHEST_PROTOCOL)
        for place in order:
            before = len(chunks)
            if isinstance(pickler, TaskPickler):
                pickler.dump_named(things[place], _describe(place))
            else:
                pickler.dump(things[place])
            if sum(len(chunk.data) for chunk in chunks[before:]) > _LARGEST_CHUNK // 16:
                self._large.add(place)
        return chunks

    def _share(self, data: memoryview) -> Chunk:
        sample = data[:: len(data) // 256 | 1].tobytes()
        chunk = self._by_sample.get(sample)
        if chunk is None or len(chunk.data) != len(data) or not chunk.data.startswith(data):
            content = data.tobytes()
            chunk = self._by_sample[sample] = self._by_content.setdefault(content, Chunk(content))
        return chunk


def _describe(place: object) -> str:
    if place is None:
        return "the task's function"
    return f"args[{place}]" if isinstance(place, int) else f"the argument {place}"


class _Sink(list[Chunk]):
    def __init__(self, share: Callable[[memoryview], Chunk]) -> None:
        self._share = share

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        starts = range(0, len(view), _LARGEST_CHUNK)
        self.extend(self._share(view[start : start + _LARGEST_CHUNK]) for start in starts)


def unpack(packed: bytes) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
    stream = io.BytesIO(packed)
    order, count, names = pickle.load(stream)
    load = pickle.Unpickler(stream).load
    things = {place: load() for place in order}
    return things[None], [things[n] for n in range(count)], {name: things[name] for name in names}
