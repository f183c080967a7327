"""Proof of a lease that outlives the deletion of the ledger.

A holder needs a moment to notice that its entry is gone, and a stopped one never does. So each
lease also read-locks one byte for each of its GPUs on the ledger's *parent* folder. A locked byte
that no entry explains is a lease that has yet to register again. Linux only; elsewhere, and where
the parent cannot be read, there is no such proof.
"""

from __future__ import annotations

import os
import struct
import sys
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from .._os.descriptors import Descriptor
from .._os.files import Location

if TYPE_CHECKING or sys.platform == "linux":
    import fcntl

_FLOCK = struct.Struct("hhqqi4x")
_SPAN = 2**32


def take(location: Location, id: str, uuids: Iterable[str]) -> Descriptor | None:
    """Lock a lease's byte for each of its GPUs. They stay locked while the result is open."""
    if sys.platform != "linux":
        return None
    parent = None
    with suppress(OSError):
        parent = _parent_of(location)
        for uuid in uuids:
            byte = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, _base(location, uuid) + _slot(id), 1, 0)
            fcntl.fcntl(parent.fd, fcntl.F_OFD_SETLK, byte)
    return parent


def release(parent: Descriptor) -> None:
    """Drop the locks, also for processes that were handed a copy of the descriptor."""
    if sys.platform == "linux" and parent.fd >= 0:
        with suppress(OSError):
            fcntl.fcntl(parent.fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, 0, 0, 0, 0))
    parent.close()


def unexplained(location: Location, ids: Mapping[str, Iterable[str]]) -> list[str]:
    """Find the GPUs that have a lease other than those in *ids*, which lists them by UUID."""
    if sys.platform != "linux":
        return []
    try:
        with _parent_of(location) as parent:
            return [u for u in ids if _has_stranger(parent.fd, _base(location, u), ids[u])]
    except OSError:
        return []


def _parent_of(location: Location) -> Descriptor:
    return Descriptor(os.open, os.path.dirname(location.path), os.O_RDONLY)


def _has_stranger(fd: int, base: int, ids: Iterable[str]) -> bool:
    """Whether a byte is locked in any gap between the bytes of these leases."""
    if sys.platform != "linux":
        return False
    start = 0
    for end in [*sorted(map(_slot, ids)), _SPAN]:
        if end > start:
            gap = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, base + start, end - start, 0)
            if _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, gap))[0] != fcntl.F_UNLCK:
                return True
        start = end + 1
    return False


def _base(location: Location, uuid: str) -> int:
    return (zlib.crc32(os.fsencode(f"{os.path.basename(location.path)}/{uuid}")) >> 2) * _SPAN


def _slot(id: str) -> int:
    return int(id[:8], 16)
