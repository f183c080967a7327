"""The shared folder on Windows, where an open file stands in the way of others."""

import ctypes
import errno
import functools
import msvcrt
import os
import stat
import sys
import time
from contextlib import suppress
from itertools import islice

from ..descriptors import Descriptor
from ..files import Files, Location, fresh_id
from ..windows import api, locks

assert sys.platform == "win32"

#: Everyone may modify and delete, here and below. What ProgramData hands down would let only a
#: file's maker change it, and so nobody could sweep for another user.
_ACCESS = "D:(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICI;0x1301ff;;;WD)"
_READ, _WRITE = 0x80000000, 0x40000000
_SHARE_ALL = 7  # Python's own `open` would keep others from renaming and deleting the file.
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_OPEN_THE_LINK_ITSELF, _FOLDERS_TOO = 0x00200000, 0x02000000
#: Seconds to wait for a reader, or a virus scanner, to close a file that is to be replaced.
_RENAME_TIMEOUT = 2.0


class Folder(Files):
    def __init__(self, location: Location, *, create: bool = False) -> None:
        if location.outer:
            Folder(location.outer, create=create)
        self._path = location.path
        if create and not os.path.lexists(self._path):
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            with suppress(FileExistsError):
                api.create_directory(self._path, ctypes.byref(_for_everyone()))
        found = os.lstat(self._path)
        if _is_link(found) or not stat.S_ISDIR(found.st_mode):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))

    def close(self) -> None:
        """Do nothing. There is no handle, as Windows opens files by their whole path."""

    def names(self, limit: int) -> list[str]:
        with os.scandir(self._path) as found:
            return [item.name for item in islice(found, limit)]

    def open(self, name: str, flags: int = os.O_RDONLY) -> Descriptor:
        return self._open(name, _OPEN_EXISTING, write=bool(flags & os.O_RDWR))

    def modified(self, name: str) -> int | None:
        try:
            return os.lstat(self._at(name)).st_mtime_ns
        except OSError:
            return None

    def create_pipe(self, name: str) -> Descriptor:
        """Make a plain file, as there are no FIFOs."""
        return self._create(name, 0o666)

    def open_shared(self, name: str) -> Descriptor:
        """Open a file that anyone may write, making it if need be."""
        return self._open(name, _OPEN_ALWAYS, write=True)

    def rename(self, old: str, new: str) -> None:
        deadline = time.monotonic() + _RENAME_TIMEOUT
        while True:
            try:
                return os.replace(self._at(old), self._at(new))
            except PermissionError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.002)

    def stamp(self, name: str, when: int | None = None) -> bool:
        with suppress(OSError), self.open(name, os.O_RDWR) as file:
            locks.touch(file.fd, when)
            return True
        return False

    def remove(self, name: str) -> None:
        # A deleted file may keep its name while a waiter has it open, and then refuses to be
        # opened, like a live lease that cannot be read. So it first gets the name of a draft.
        path, aside = self._at(name), self._at(f"{fresh_id()}.tmp")
        with suppress(OSError):
            os.rename(path, aside)
            path = aside
        with suppress(OSError):
            os.unlink(path)

    def _create(self, name: str, mode: int) -> Descriptor:
        """Make a file that all may write, whatever *mode* is. Others set the times of a record."""
        return self._open(name, _CREATE_NEW, write=True)

    def _open(self, name: str, disposition: int, *, write: bool) -> Descriptor:
        try:
            handle = api.create_file(
                self._at(name),
                _READ | _WRITE if write else _READ,
                _SHARE_ALL,
                None if disposition == _OPEN_EXISTING else ctypes.byref(_for_everyone()),
                disposition,
                _OPEN_THE_LINK_ITSELF | _FOLDERS_TOO,
                None,
            )
        except OSError as error:
            error.filename, error.strerror = name, (error.strerror or "").rstrip(".")
            raise
        try:
            file = Descriptor(msvcrt.open_osfhandle, handle, os.O_NOINHERIT)
        except OSError:
            api.close_handle(handle)
            raise
        if _is_link(os.fstat(file.fd)):
            file.close()
            raise OSError(errno.ELOOP, "it is a link", name)
        return file

    def _at(self, name: str) -> str:
        return os.path.join(self._path, name)


def is_at(fd: int, location: Location, name: str) -> bool:
    """Whether *fd* is still the file that others find under this name."""
    try:
        # Two handles, since Python may identify a file in another way when given its path.
        with Folder(location).open(name) as there:
            # One folder is on one volume, whose number Wine forgets when a file is renamed.
            return os.fstat(fd).st_ino == os.fstat(there.fd).st_ino
    except OSError:
        return False


def _is_link(found: os.stat_result) -> bool:
    """Whether it is a symbolic link or a junction."""
    return bool(found.st_file_attributes & stat.FILE_ATTRIBUTE_REPARSE_POINT)


@functools.cache
def _for_everyone() -> api.SecurityAttributes:
    descriptor = ctypes.c_void_p()
    api.parse_security(_ACCESS, 1, ctypes.byref(descriptor), None)
    return api.SecurityAttributes(ctypes.sizeof(api.SecurityAttributes), descriptor, False)
