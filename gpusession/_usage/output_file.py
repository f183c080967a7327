"""Files that other programs may read at any moment: the metrics and the page."""

import os
from pathlib import Path

from .._os.files import fresh_id
from ..errors import GpuSessionError

READABLE_BY_ALL = 0o644


class OutputFileError(GpuSessionError):
    """A file that was asked for cannot be written."""


def check_folder(path: str) -> None:
    """Raise if the file's folder is missing, which is a mistake rather than a passing fault."""
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(os.path.realpath(path))):
        raise OutputFileError(
            f"{path!r} cannot be written.", fix="Name a file in a folder that exists."
        )


def replace_file(path: str, data: bytes, mode: int | None = None) -> None:
    """Replace a file in one step. Without a *mode*, the umask decides who may read it."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_bytes(data)  # A device or a pipe, such as /dev/stdout, must stay one.
        else:
            _replace(Path(os.path.realpath(path)), data, mode)
    except OSError as error:
        raise OutputFileError(f"{path!r} cannot be written: {error.strerror}.") from error


def _replace(path: Path, data: bytes, mode: int | None) -> None:
    # node-exporter reads every file whose name ends in `.prom`, so the draft's must not.
    draft = path.with_name(f".{path.name}.{fresh_id()}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
        if mode is not None:
            draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
