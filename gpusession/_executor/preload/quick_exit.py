"""The end of a forked worker.

Python would take half a second to dismantle PyTorch, with the lease still held. So the worker only
waits for its threads, runs its exit handlers and closes its files.
"""

import atexit
import ctypes
import gc
import io
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NoReturn

_BOTTOM_LAYERS = (io.BufferedWriter, io.BufferedRandom, io.FileIO)


def writable_files() -> list[io.IOBase]:
    """Returns the open files that were made since `gc.freeze`."""
    found = []
    for thing in gc.get_objects():
        with suppress(Exception):  # It is closed, or its class is odd.
            if issubclass(type(thing), io.IOBase) and thing.writable():
                found.append(thing)
    return found


def flush(files: Iterable[io.IOBase]) -> None:
    for file in files:
        with suppress(Exception):
            file.flush()
    ctypes.CDLL(None).fflush(None)


def leave(inherited_files: Iterable[io.IOBase]) -> NoReturn:
    any_threading: Any = threading
    any_threading._shutdown()  # noqa: SLF001
    atexit._run_exitfuncs()  # noqa: SLF001
    for file in sorted(writable_files(), key=_depth):
        with suppress(Exception):
            file.close()
    flush(inherited_files)
    os._exit(0)


def _depth(file: io.IOBase) -> tuple[bool, bool, bool]:
    """Text is closed before a compressor beneath it, and that before its buffer and its file."""
    return (
        not isinstance(file, io.TextIOBase),
        isinstance(file, _BOTTOM_LAYERS),
        isinstance(file, io.RawIOBase),
    )
