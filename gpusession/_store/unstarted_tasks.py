"""How many tasks the user's executors have yet to start. Such tasks have no rows in the store."""

import os
from contextlib import suppress

from .folder import StateFolder, Token

_KIND = "sweep"
_DIGITS = 20


class UnstartedTasks:
    """Publishes one executor's count, in a token that exists while the count is not 0."""

    def __init__(self) -> None:
        self._token: Token | None = None
        self._count = 0

    def publish(self, count: int) -> None:
        if count == self._count:
            return
        self._count = count
        if count:
            self._token = self._token or Token(StateFolder(), _KIND)
            os.lseek(self._token.descriptor.fd, 0, os.SEEK_SET)
            os.write(self._token.descriptor.fd, str(count).ljust(_DIGITS).encode())
        elif self._token:
            self._token.close()
            self._token = None


def total(folder: StateFolder) -> int:
    count = 0
    for token in folder.tokens():
        with suppress(OSError, ValueError):
            if token.endswith(f".{_KIND}") and folder.is_alive(token):
                with open(folder.token_path(token), "rb") as file:
                    count += int(file.read(_DIGITS))
    return count
