"""A fresh process that gets a lease, runs one call, and ends. This is the launcher's side."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from .._core.lifecycle import describe_code
from .._core.request import Request
from .._launch.child import Child
from .._os import helper
from .._os.channel import Channel
from ..errors import GpuSessionError
from . import lifeline
from .messages import Call, ProcessSettings, Refused, Result, SharedFile, Start
from .output import Destination, Relay
from .pickling import Chunk
from .preload.fork_server import ForkedWorker, ForkServer


class RemoteTraceback(Exception):
    """Set as the cause of a task's exception, so that it prints with it."""


class Worker:
    """Starts Python at once, and has it claim when `begin` is called."""

    channel: Channel
    child: Child | ForkedWorker

    def __init__(self, settings: ProcessSettings, server: ForkServer | None = None) -> None:
        self._settings = settings
        self.result: Result | None = None
        self._has_raised = False
        self._content: bytes | None = None
        self._relays: dict[str, Relay] = {}
        self._compilation_cache: str | None = None
        # A server may die just after its fork. That worker has the first descriptors, and ends when
        # they are closed, so the one that starts cold in its place needs new ones.
        if server is None or not self._start(server):
            self._start(None)

    def _start(self, server: ForkServer | None) -> bool:
        """Returns False if the *server* gave no worker."""
        held, watched = lifeline.create()
        with watched, ExitStack() as ours:
            ours.enter_context(held)
            self._file = SharedFile.create()
            fds = watched.fd, ours.enter_context(self._file.descriptor).fd
            if server is None:
                env, folder = self._settings.env, self._settings.folder
                started = helper.start("_executor.worker_main", env=env, cwd=folder, fds=fds)
                self.child, self.channel = Child(started.process, leads_group=True), started.channel
            elif forked := server.fork(fds, self._settings):
                self.child, self.channel = forked, forked.channel
                self._compilation_cache = server.compilation_cache
            else:
                return False
            ours.callback(self.channel.close)
            self._descriptors = ours.pop_all()
        return True

    def begin(self, request: Request | None) -> None:
        _, folder, path, argv = self._settings
        self.channel.send(Start(request, folder, path, argv, os.getpid()))

    def call(
        self,
        chunks: Iterable[Chunk],
        *,
        with_channel: bool = False,
        token: str | None = None,
        job_id: int | None = None,
        setup: bytes | None = None,
        output: Mapping[str, Destination] | None = None,
    ) -> None:
        self._file.put(chunk.data for chunk in chunks)
        for name, destination in (output or {}).items():
            with suppress(RuntimeError):  # No thread can start while the interpreter shuts down.
                self._relays[name] = Relay(destination)
        pipes = list(self._relays)
        call = Call(with_channel, token, job_id, setup, pipes, self._compilation_cache)
        self.channel.send(call, [relay.writing.fd for relay in self._relays.values()])
        for relay in self._relays.values():
            relay.writing.close()

    def receive(self) -> object:
        message = self.channel.receive()
        if isinstance(message, Result):
            self.result, self._has_raised = message, message.has_raised
            self._content = self._file.take()
        elif isinstance(message, Refused):
            self._has_raised, self._content = True, self._file.take()
        return message

    def end(self) -> int | None:
        """Kills it if it is still alive, and returns its exit code."""
        self.child.kill()
        code = self.child.wait(None)
        self._descriptors.close()
        return code

    @property
    def traceback(self) -> str:
        """The traceback of what the call has raised. Reading it runs none of the user's code."""
        if self._has_raised and self._content:
            return str(pickle.loads(self._content)[1])
        return ""

    def outcome(self) -> Any:
        """After `end`, returns what the call returned. Raises what it raised, or what killed it."""
        for relay in self._relays.values():
            relay.finish()
        pid = self.child.pid
        if self._content is None:
            how = describe_code(self.child.wait(0))
            raise GpuSessionError(f"The task's process (pid {pid}) {how}.")
        if not self._has_raised:
            return pickle.loads(self._content)
        pickled, text = pickle.loads(self._content)
        try:
            error = pickle.loads(pickled)
        except BaseException:  # Unpickling runs the user's code, which may even exit.
            error = None
        if not isinstance(error, Exception):
            error = GpuSessionError(f"The task raised {text.strip().splitlines()[-1]}")
        raise error from RemoteTraceback(f"in process {pid}:\n{text}")
