"""A call, pickled as it is when it is submitted. Calls that have large data in common share it."""

import io
import pickle
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import cloudpickle

_LARGEST_PIECE = 2**20


class Piece:
    def __init__(self, data: bytes) -> None:
        self.data = data


class Packer:
    """A piece is kept for as long as some packed call has it."""

    def __init__(self, pickler: type[pickle.Pickler] = cloudpickle.CloudPickler) -> None:
        self._pickler = pickler
        self._by_content: weakref.WeakValueDictionary[bytes, Piece] = weakref.WeakValueDictionary()
        #: The latest piece with each sample. Comparing with it is far quicker than hashing.
        self._by_sample: weakref.WeakValueDictionary[bytes, Piece] = weakref.WeakValueDictionary()

    def pack(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Piece]:
        pieces = _Sink(self._share)
        pickler = self._pickler(pieces, pickle.HIGHEST_PROTOCOL)
        # One by one, so that a large argument is cut in the same places whatever stands before it.
        # It is the same pickler, so an object that is passed twice is still one object.
        for thing in ((len(args), list(kwargs)), function, *args, *kwargs.values()):
            pickler.dump(thing)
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


def join(pieces: Iterable[Piece]) -> bytes:
    return b"".join(piece.data for piece in pieces)


def unpack(packed: bytes) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
    load = pickle.Unpickler(io.BytesIO(packed)).load
    count, names = load()
    return load(), [load() for _ in range(count)], {name: load() for name in names}
