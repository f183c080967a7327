"""Opens a log file, and unpacks it if its name says that it is compressed or a tar archive."""

import gzip
import io
import os
import re
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import IO

from ..errors import InvalidRequestError
from .decoding import BLOCK

_TAR = re.compile(r"\.(?:tar(?:\.(?:gz|bz2|xz))?|tgz|tbz2?|txz)$", re.IGNORECASE)
#: Read as text, these would seem to hold no failure.
_OTHER_ARCHIVE = re.compile(r"\.(?:(?i:zip|7z|rar|lzma|lz4|lzo?|zstd?|br|gzip|bz|bzip2)|Z)$")
#: `ImportError` is among them because some Pythons are built without `bz2` or `lzma`.
READ_ERRORS = (OSError, EOFError, ImportError, tarfile.TarError, zlib.error)


@contextmanager
def open_logs(path: str) -> Iterator[Iterable[Iterator[bytes]]]:
    """Open a file, and give the blocks of each log in it. Only a tar archive has several logs.

    Each log must be read before the next is asked for. Reading may raise any of `READ_ERRORS`.
    """
    if archive := _OTHER_ARCHIVE.search(path):
        raise InvalidRequestError(
            f"Cannot read {path!r}: it is a {archive[0]} archive.",
            fix="Unpack it first. Only .gz, .bz2, .xz and tar files are unpacked for you.",
        )
    with _open(path) as file:
        if _TAR.search(path):
            yield _members(file)
        else:
            yield [blocks(file)]


def blocks(file: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    while block := file.read(BLOCK):
        yield block


def _members(file: io.BufferedIOBase) -> Iterator[Iterator[bytes]]:
    with tarfile.open(fileobj=file, mode="r|") as tar:
        for member in tar:
            if member.isfile() and (content := tar.extractfile(member)):
                yield blocks(content)
    # `tarfile` stops before the end of a compressed file, where the checksum is tested.
    while file.read(BLOCK):
        pass


def _open(path: str) -> AbstractContextManager[io.BufferedIOBase]:
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (".gz", ".tgz"):
        return gzip.open(path)
    if suffix in (".bz2", ".tbz", ".tbz2"):
        import bz2

        return bz2.open(path)
    if suffix in (".xz", ".txz"):
        return _open_xz(path)
    return open(path, "rb")


@contextmanager
def _open_xz(path: str) -> Iterator[io.BufferedIOBase]:
    import lzma

    try:
        with lzma.open(path) as file:
            yield file
    except lzma.LZMAError as error:
        raise OSError(str(error)) from error
