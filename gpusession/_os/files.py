"""Reading and replacing whole files, on top of what each platform's `Folder` provides."""

from __future__ import annotations

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from .descriptors import Descriptor

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")


class Location(NamedTuple):
    """A folder that every user can write to, so that no link in it may be followed."""

    #: The last part of the path is never followed if it is a link.
    path: str
    #: The shared folder that this one is kept inside.
    outer: Location | None = None

    def inside(self, name: str) -> Location:
        return Location(os.path.join(self.path, name), self)


def current_folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # It has been deleted.
        return None


def fresh_id() -> str:
    return os.urandom(8).hex()


def out_of_resources(error: OSError) -> bool:
    """Whether the error is about this process's resources, and says nothing about the file."""
    return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Files(ABC):
    """What the `Folder` of every platform can do."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def read(self, name: str, limit: int) -> bytes:
        """Read up to *limit* bytes. A file that is missing or cannot be read gives none."""
        try:
            with self.open(name) as file:
                return os.read(file.fd, limit)
        except OSError as error:
            if out_of_resources(error):
                raise
            return b""

    def visit_each(self, names: Sequence[str], action: Callable[[int], T]) -> list[T | OSError]:
        """Open each file for reading, call *action* with its descriptor, and close it.

        Returns the result or the error for each file. An error of the opening has a `filename`.
        """
        results: list[T | OSError] = []
        for name in names:
            try:
                with self.open(name) as file:
                    results.append(action(file.fd))
            except OSError as error:
                results.append(error)
        return results

    def write(self, name: str, data: bytes, *, via: str) -> None:
        """Replace a file in one step, so that no reader sees half of it."""
        self.remove(via)
        try:
            with self._create(via, 0o644) as file:
                while data:
                    data = data[os.write(file.fd, data) :]
            self.rename(via, name)
        except BaseException:
            self.remove(via)
            raise

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def open(self, name: str, flags: int = os.O_RDONLY) -> Descriptor: ...

    @abstractmethod
    def rename(self, old: str, new: str) -> None: ...

    @abstractmethod
    def remove(self, name: str) -> None: ...

    @abstractmethod
    def _create(self, name: str, mode: int) -> Descriptor: ...
