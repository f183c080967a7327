"""The private folder that holds the store, the logs, and the locks of what is alive."""

import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .._os.descriptors import Descriptor
from .._os.files import fresh_id
from ..errors import GpuSessionError

STATE_VARIABLE = "GPUSESSION_STATE"


class StoreError(GpuSessionError):
    """The user's store cannot be used."""

    #: Whether trying again later may help, as when the disk is full.
    is_transient = False


class StateFolder:
    def __init__(self, path: str | None = None) -> None:
        self.path = path or os.environ.get(STATE_VARIABLE) or _default_path()
        if not os.path.isabs(self.path):
            raise StoreError(
                f"{STATE_VARIABLE}={self.path!r} is not an absolute path.",
                fix="Jobs run in other folders, so give the whole path.",
            )

    def __truediv__(self, name: str) -> str:
        return os.path.join(self.path, name)

    def log(self, job: int) -> str:
        return os.path.join(self.path, "logs", f"{job}.log")

    def prepare(self) -> None:
        """Creates the folder if it is missing, and makes it private.

        Whoever could write here could have their own commands run as this user.
        """
        with self.errors():
            if not os.path.lexists(self.path):
                with suppress(FileExistsError):
                    os.makedirs(self.path, 0o700)
                    os.chmod(self.path, 0o700)  # Whatever the umask.
            self.check_owner()
            if os.stat(self.path).st_mode & 0o077 and sys.platform != "win32":
                os.chmod(self.path, 0o700)
            for name in ("live", "logs", "runners"):
                with suppress(FileExistsError):
                    os.mkdir(self / name, 0o700)
                    os.chmod(self / name, 0o700)

    def check_owner(self) -> None:
        found = os.stat(self.path)
        shared = sys.platform != "win32" and (
            found.st_uid != os.geteuid() or found.st_mode & stat.S_ISVTX
        )
        if shared:
            raise StoreError(
                f"The job store {self.path} is not in a folder of your own.",
                fix=f"Set {STATE_VARIABLE} to a folder that only you use.",
            )

    def token_path(self, token: str | None) -> str:
        return os.path.join(self.path, "live", token or "?")

    def is_alive(self, token: str | None) -> bool:
        """Returns whether some process holds the lock of this file in `live/`."""
        return is_locked(self.token_path(token))

    def touch(self, token: str | None) -> None:
        """Notes that the job still runs. If it is lost, the latest such time counts as its end."""
        with suppress(OSError):
            os.utime(self.token_path(token))

    def last_seen(self, token: str | None) -> float:
        with suppress(OSError):
            return os.stat(self.token_path(token)).st_mtime
        return time.time()

    def exit_code(self, token: str | None) -> int | None:
        """Returns the code that a script has left in its session's token, if it has left one."""
        with suppress(OSError, IndexError), open(self.token_path(token), "rb") as file:
            return file.read(1)[0]
        return None

    def tokens(self) -> list[str]:
        with suppress(FileNotFoundError):
            return os.listdir(self / "live")
        return []

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turns an `OSError` into a `StoreError` that names this folder."""
        try:
            yield
        except OSError as error:
            if isinstance(error, GpuSessionError) or error.errno is None:
                raise
            problem = StoreError(
                f"The job store {self.path} cannot be used: {error.strerror}.",
                fix=f"Mend that, or set {STATE_VARIABLE} to another folder.",
            )
            problem.is_transient = not isinstance(error, FileNotFoundError)
            raise problem from error


class Token:
    """A locked file, which shows that a job or a sweep is alive however its processes end."""

    def __init__(self, folder: StateFolder, kind: str) -> None:
        self.name = f"{fresh_id()}.{kind}"
        self.path = folder.token_path(self.name)
        folder.prepare()
        with folder.errors():
            self.descriptor = open_private(self.path, os.O_RDWR | os.O_EXCL)
            while not self.descriptor.try_lock():  # A reader is testing it.
                time.sleep(0.001)

    def close(self) -> None:
        self.descriptor.close()
        for path in (self.path, f"{self.path}.order"):
            with suppress(OSError):
                os.unlink(path)


def open_private(path: str, flags: int) -> Descriptor:
    file = Descriptor(os.open, path, flags | os.O_CREAT, 0o600)
    os.chmod(path, 0o600)  # Whatever the umask.
    return file


def take_lock(path: str) -> Descriptor | None:
    """Locks a private file without waiting. Returns None if another process holds the lock."""
    while True:
        lock = open_private(path, os.O_RDWR)
        if lock.try_lock():
            return lock
        lock.close()
        if is_locked(path):
            return None
        time.sleep(0.002)  # Another process was only testing the lock.


def is_locked(path: str) -> bool:
    try:
        with Descriptor(os.open, path, os.O_RDONLY) as file:
            return file.is_held()
    except FileNotFoundError:
        return False


def _default_path() -> str:
    """Returns a folder for this host. A home folder is often shared, and its locks may not be."""
    import socket

    import platformdirs

    return os.path.join(
        platformdirs.user_state_dir("gpusession", appauthor=False), socket.gethostname()
    )
