"""`park` and `resume`, as a file beside a job's token. Whoever has the job parked locks it."""

import enum
import os
from contextlib import suppress

from .._os.descriptors import Descriptor
from .._store.folder import StateFolder, open_private, take_lock

_LENGTH = 8


class Order(enum.Enum):
    PARK = "park"
    RESUME = "resume"


def give(folder: StateFolder, token: str, order: Order) -> None:
    with folder.errors(), open_private(_path(folder, token), os.O_WRONLY) as file:
        os.write(file.fd, order.value.ljust(_LENGTH).encode())


def read(folder: StateFolder, token: str) -> Order | None:
    with suppress(OSError, ValueError), open(_path(folder, token), encoding="ascii") as file:
        return Order(file.read(_LENGTH).strip())
    return None


def withdraw(folder: StateFolder, token: str, only: Order | None = None) -> None:
    """Removes an order that has been carried out or refused."""
    with suppress(OSError):
        if only in (None, read(folder, token)):
            os.truncate(_path(folder, token), 0)


def take_charge(folder: StateFolder, token: str) -> Descriptor | None:
    """Returns the lock that shows who will bring the job back, or None if another has it."""
    with folder.errors():
        return take_lock(_path(folder, token))


def has_someone_in_charge(folder: StateFolder, token: str) -> bool:
    return folder.is_alive(f"{token}.order")


def _path(folder: StateFolder, token: str) -> str:
    return folder.token_path(f"{token}.order")
