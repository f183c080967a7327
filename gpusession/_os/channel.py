"""The one kind of connection between our processes: pickled messages on a socket."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from .descriptors import Descriptor


class Closed:
    """What `Channel.receive` returns once the other side has gone."""


class Channel:
    """One end of a connection. No forked child keeps its descriptor."""

    def __init__(self, fd: int) -> None:
        self._descriptor = Descriptor(int, fd)
        os.set_inheritable(fd, False)
        if sys.platform != "win32":  # The program may have set a default time-out for sockets.
            os.set_blocking(fd, True)

    @staticmethod
    def pair() -> tuple[Channel, socket.socket]:
        """Returns our end, and the socket whose descriptor the other process is to get."""
        ours, theirs = socket.socketpair()
        return Channel(ours.detach()), theirs

    def fileno(self) -> int:
        return self._descriptor.fd

    def close(self) -> None:
        self._descriptor.close()

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        """Sends a message and then any descriptors. If the other side has died, `receive` tells."""
        with suppress(OSError):
            self._connection().send(message)
            if fds and sys.platform != "win32":
                with self._socket() as duplicate:
                    socket.send_fds(duplicate, [b"!"], fds)

    def receive(self) -> Any:
        try:
            return self._connection().recv()
        except TimeoutError:  # It comes from an alarm of the user's.
            raise
        except (EOFError, OSError):
            return Closed()

    def receive_descriptors(self) -> list[int]:
        if sys.platform == "win32":
            raise NotImplementedError
        with self._socket() as duplicate:
            return socket.recv_fds(duplicate, 1, 16)[1]

    def poll(self, timeout: float | None) -> bool:
        """Returns whether `receive` would return at once."""
        return self._connection().poll(timeout)

    def _connection(self) -> _BorrowedConnection:
        if self.fileno() < 0:
            raise BrokenPipeError("the channel is closed")
        return _BorrowedConnection(self.fileno())

    def _socket(self) -> socket.socket:
        duplicate = socket.socket(fileno=os.dup(self.fileno()))
        duplicate.setblocking(True)
        return duplicate


class _BorrowedConnection(Connection):
    def _close(self) -> None:
        """Leaves the descriptor open, since it belongs to the `Channel`."""
