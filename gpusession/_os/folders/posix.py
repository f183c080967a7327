"""The shared folder on Linux and macOS, reached through a descriptor."""

import functools
import os
import stat
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from ..descriptors import Descriptor, Visitor
from ..files import Files, Location, fresh_id

assert sys.platform != "win32"

T = TypeVar("T")

# systemd's cleaner ages files out of /tmp, but spares sticky ones.
_STICKY = stat.S_ISVTX if sys.platform == "linux" else 0
# Without O_NONBLOCK, opening a FIFO that someone has planted would never return.
_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class Folder(Files):
    def __init__(self, location: Location, *, create: bool = False) -> None:
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        if location.outer:
            Folder(location.outer, create=create).close()
        try:
            self._folder = Descriptor(os.open, location.path, flags)
        except FileNotFoundError:
            if not create:
                raise
            _make_shared_folder(location.path)
            self._folder = Descriptor(os.open, location.path, flags)
        self._fd = self._folder.fd

    def close(self) -> None:
        self._folder.close()
        self._fd = -1

    def names(self, limit: int) -> list[str]:
        with os.scandir(self._fd) as found:
            return [item.name for item in islice(found, limit)]

    def open(self, name: str, flags: int = os.O_RDONLY) -> Descriptor:
        return Descriptor(os.open, name, flags | _SAFELY, 0o600, dir_fd=self._fd)

    def visit_each(self, names: Sequence[str], action: Callable[[int], T]) -> list[T | OSError]:
        opener = functools.partial(os.open, flags=os.O_RDONLY | _SAFELY, dir_fd=self._fd)
        with Visitor() as visitor:
            return visitor.visit_each(opener, names, action)

    def modified(self, name: str) -> int | None:
        try:
            return os.stat(name, dir_fd=self._fd, follow_symlinks=False).st_mtime_ns
        except OSError:
            return None

    def create_pipe(self, name: str) -> Descriptor:
        """Make a FIFO that anyone may open, or a plain file where the file system has none."""
        if sys.platform != "linux":  # macOS and the BSDs do not lock a FIFO.
            return self._create(name, 0o666)
        try:
            os.mkfifo(name, 0o600, dir_fd=self._fd)
        except (OSError, NotImplementedError):
            return self._create(name, 0o666)
        try:
            file = self.open(name, os.O_RDWR)
        except PermissionError:  # A umask that shuts out even the owner.
            os.chmod(name, 0o600, dir_fd=self._fd, follow_symlinks=False)
            file = self.open(name, os.O_RDWR)
        os.fchmod(file.fd, 0o666 | _STICKY)
        return file

    def open_shared(self, name: str) -> Descriptor:
        """Open a file that anyone may write, making it if need be."""
        try:
            return self.open(name, os.O_RDWR)
        except FileNotFoundError:
            # Made in place, it would for a moment have a mode that shuts other users out, and
            # would keep it if we were killed just then.
            draft = f"{fresh_id()}.new"
            self._create(draft, 0o666).close()
        try:
            with suppress(FileExistsError, FileNotFoundError):
                os.link(
                    draft, name, src_dir_fd=self._fd, dst_dir_fd=self._fd, follow_symlinks=False
                )
        finally:
            self.remove(draft)
        return self.open(name, os.O_RDWR)

    def rename(self, old: str, new: str) -> None:
        os.replace(old, new, src_dir_fd=self._fd, dst_dir_fd=self._fd)

    def stamp(self, name: str, when: int | None = None) -> bool:
        """Set the modification time, and return whether that has worked.

        Only a file's owner may give a time other than now.
        """
        with suppress(OSError):
            if when is None:
                os.utime(name, dir_fd=self._fd, follow_symlinks=False)
            else:
                os.utime(name, ns=(when, when), dir_fd=self._fd, follow_symlinks=False)
            return True
        return False

    def remove(self, name: str) -> None:
        # What cannot be removed is dead all the same: its lock decides, not its presence.
        with suppress(OSError):
            os.unlink(name, dir_fd=self._fd)

    def _create(self, name: str, mode: int) -> Descriptor:
        file = self.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        os.fchmod(file.fd, mode | _STICKY)
        return file


def is_at(fd: int, location: Location, name: str) -> bool:
    """Whether *fd* is still the file that others find under this name."""
    try:
        return os.path.samestat(os.fstat(fd), os.lstat(os.path.join(location.path, name)))
    except OSError:
        return False


def _make_shared_folder(path: str) -> None:
    """Make the folder appear with its final mode, whatever the umask.

    It is not sticky, since users remove each other's dead entries.
    """
    draft = f"{path}.{fresh_id()}"
    _make_parents(os.path.dirname(path))
    try:
        os.mkdir(draft)
        os.chmod(draft, 0o777)
        os.rename(draft, path)
    except OSError:
        if not os.path.lexists(path):
            raise
    finally:
        with suppress(OSError):
            os.rmdir(draft)


def _make_parents(path: str) -> None:
    if not os.path.lexists(path):
        _make_parents(os.path.dirname(path))
        with suppress(FileExistsError):
            os.mkdir(path)
            os.chmod(path, 0o755)
