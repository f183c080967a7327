"""Open files. A fork would inherit them, so the other process opens them again."""

import io
import os
import sys
from typing import IO, Any

from . import Reduction

_STANDARD_STREAMS = ("stdout", "stderr", "__stdout__", "__stderr__")


def standard_name(stream: object) -> str | None:
    """Returns its name in `sys`. It can be of any class, as it is in a notebook."""
    return next((name for name in _STANDARD_STREAMS if stream is getattr(sys, name)), None)


def reduce_file(file: Any) -> Reduction | None:
    if name := standard_name(file):
        return getattr, (sys, name)
    if type(file) is io.BufferedReader and (path := _path_of(file)):
        return _open_at, (path, file.tell())
    if type(file) is io.TextIOWrapper and (path := _path_of(file)) and not file.readable():
        append_from_now_on(file)
        return open, (path, "a", 1, file.encoding, file.errors)
    return None


def append_from_now_on(file: IO[str]) -> None:
    """Otherwise a file that was opened with ``"w"`` would write over the tasks' lines."""
    if sys.platform != "win32":
        import fcntl

        file.flush()
        fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | os.O_APPEND)


def _path_of(file: Any) -> str | None:
    """Returns None unless the file is open, and is still found under a name."""
    try:
        path = os.path.realpath(f"/proc/self/fd/{file.fileno()}")
        if sys.platform != "linux":
            path = os.path.abspath(file.name)
        is_plain = type(getattr(file, "buffer", file)) in (io.BufferedReader, io.BufferedWriter)
        return (
            path if is_plain and os.path.samestat(os.stat(path), os.fstat(file.fileno())) else None
        )
    except (OSError, TypeError, ValueError):
        return None


def _open_at(path: str, position: int) -> IO[bytes]:
    file = open(path, "rb")  # noqa: SIM115
    file.seek(position)
    return file
