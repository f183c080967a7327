"""`park` and `resume`, as a file beside a job's token. Whoever has the job parked locks it."""

import os
from contextlib import suppress

from .._os.descriptors import Descriptor
from .folder import StateFolder, open_private

PARK, RESUME = "park", "resume"
#: What another process needs, to find the machine that a parked job is on.
MACHINE_SETTINGS = ("GPUSESSION_DIR", "GPUSESSION_SIMULATE")


def give(folder: StateFolder, token: str, order: str) -> None:
    with folder.errors(), open_private(_path(folder, token), os.O_WRONLY) as file:
        os.write(file.fd, order.ljust(8).encode())


def read(folder: StateFolder, token: str) -> str | None:
    with suppress(OSError), open(_path(folder, token), "rb") as file:
        return file.read(8).decode(errors="replace").strip() or None
    return None


def withdraw(folder: StateFolder, token: str, only: str | None = None) -> None:
    """Once it has been carried out or refused."""
    with suppress(OSError):
        if only in (None, read(folder, token)):
            os.truncate(_path(folder, token), 0)


def take_charge(folder: StateFolder, token: str) -> Descriptor | None:
    """None if another process is in charge."""
    with folder.errors():
        while not is_in_hand(folder, token):
            lock = open_private(_path(folder, token), os.O_RDWR)
            if lock.try_lock():
                return lock
            lock.close()  # Someone is only testing it.
    return None


def is_in_hand(folder: StateFolder, token: str) -> bool:
    return folder.is_alive(f"{token}.order")


def _path(folder: StateFolder, token: str) -> str:
    return os.path.join(folder / "live", f"{token}.order")
