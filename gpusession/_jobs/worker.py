"""A fresh process that gets a lease, runs one call, and ends. This is the launcher's side."""

from __future__ import annotations

import os
import pickle
import socket
import sys
import tempfile
from collections.abc import Iterable
from typing import Any

from .._core.request import Request
from .._os.descriptors import Descriptor
from ..errors import GpuSessionError
from .child import Child, ending
from .fork_server import ForkedWorker, ForkServer
from .messages import Call, Channel, Message, Parcel, Raised, Returned, Start, Surroundings
from .packing import Piece


class RemoteTraceback(Exception):
    """Set as the cause of a task's exception, so that it prints with it."""


class Worker:
    """It starts Python at once, and claims when it is told to `begin`."""

    def __init__(self, surroundings: Surroundings, server: ForkServer | None = None) -> None:
        self._surroundings = surroundings
        self._answer: Returned | Raised | None = None
        # A server may die just after its fork. That worker has the first descriptors, and ends when
        # they are closed, so the one that starts cold in its place needs new ones.
        if server is None or not self._start(server):
            self._start(None)

    def _start(self, server: ForkServer | None) -> bool:
        """False if the *server* gave no worker."""
        ours, theirs = socket.socketpair()
        with theirs:
            self.channel = Channel(ours.detach())
            # Nothing is written to this pipe. The kernel kills the worker when it closes.
            watched, held = os.pipe()
            self._descriptors = [self.channel.descriptor, Descriptor(int, held)]
            child: Child | ForkedWorker | None = None
            try:
                self._parcel = Parcel(_nameless_file())
                self._descriptors.append(self._parcel.descriptor)
                fds = theirs.fileno(), watched, self._parcel.descriptor.fd
                env, folder = self._surroundings.env, self._surroundings.folder
                if server:
                    child = server.fork(fds, self._surroundings)
                else:
                    child = Child.python("worker_main", fds, env=env, cwd=folder, pass_fds=fds)
            finally:
                os.close(watched)
                if child is None:
                    self._close()
        if child:
            self.child: Child | ForkedWorker = child
        return child is not None

    def begin(self, request: Request | None) -> None:
        path, argv = self._surroundings.path, self._surroundings.argv
        self.channel.tell(Start(request, path, argv, os.getpid()))

    def call(
        self, pieces: Iterable[Piece], *, with_channel: bool = False, token: str | None = None
    ) -> None:
        self._parcel.put(piece.data for piece in pieces)
        self.channel.tell(Call(with_channel, token))

    def hear(self) -> Message:
        message = self.channel.hear()
        if isinstance(message, Returned | Raised):
            self._answer, self._content = message, self._parcel.take()
        return message

    def end(self) -> None:
        self.child.kill()
        self.child.wait(None)
        self._close()

    @property
    def has_returned(self) -> bool:
        return isinstance(self._answer, Returned)

    @property
    def raised(self) -> Raised | None:
        return self._answer if isinstance(self._answer, Raised) else None

    @property
    def traceback(self) -> str:
        """Of what the call raised. Reading it runs none of the user's code."""
        return str(pickle.loads(self._content)[1]) if isinstance(self._answer, Raised) else ""

    def outcome(self) -> Any:
        """After `end`: what the call returned. Raises what it raised, or what killed it."""
        answer, pid = self._answer, self.child.pid
        if answer is None:
            how = "has died" if (code := self.child.wait(0)) is None else ending(code)
            raise GpuSessionError(f"The task's process (pid {pid}) {how}.")
        if isinstance(answer, Returned):
            return pickle.loads(self._content)
        pickled, text = pickle.loads(self._content)
        try:
            error = pickle.loads(pickled)
        except BaseException:  # Unpickling runs the user's code, which may even exit.
            error = None
        if not isinstance(error, Exception):
            error = GpuSessionError(f"The task raised {text.strip().splitlines()[-1]}")
        raise error from RemoteTraceback(f"in process {pid}:\n{text}")

    def _close(self) -> None:
        for descriptor in self._descriptors:
            descriptor.close()


def _nameless_file() -> int:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return os.memfd_create("gpusession")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
