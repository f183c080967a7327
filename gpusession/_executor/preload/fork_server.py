"""The launcher's side of a fork server. If that fails in any way, workers still start cold."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from ..._caps import console
from ..._core.lifecycle import describe_code
from ..._launch.child import Child
from ..._os import helper
from ..._os.channel import Channel, Closed
from ..._os.descriptors import Descriptor
from ..._os.native import system
from ..._os.process_tree import ProcessTree
from .. import lifeline
from ..compilation_cache import CompilationCache
from ..messages import ProcessSettings
from .messages import Fork, Loaded, Preload, Reap


class ForkServer:
    channel: Channel
    _lifeline: Descriptor

    def __init__(self, modules: Sequence[str], settings: ProcessSettings) -> None:
        self.is_loading = False
        self._child: Child | None = None
        self._cache: CompilationCache | None = None
        self._launcher = os.getpid()
        if sys.platform != "linux":
            self._give_up("a fork is safe only on Linux")
            return
        self._lifeline, watched = lifeline.create()
        try:
            with watched:
                module, env, folder = "_executor.preload.fork_server_main", *settings[:2]
                process, self.channel = helper.start(module, env=env, cwd=folder, fds=[watched.fd])
        except OSError as error:
            self._lifeline.close()
            self._give_up(f"the process for it could not be started ({error})")
            return
        self._child, self.is_loading = Child(process), True
        self.channel.send(Preload(modules, settings))

    def finish_loading(self) -> None:
        """Call this once its channel can be read."""
        message, self.is_loading = self.channel.receive(), False
        if not isinstance(message, Loaded):
            self._report_death()
        elif message.obstacle:
            self._give_up(message.obstacle)
        elif message.has_jax:
            with suppress(OSError):  # With no room for a folder, each task compiles for itself.
                self._cache = CompilationCache()

    @property
    def compilation_cache(self) -> str | None:
        return self._cache.path if self._cache else None

    def fork(self, fds: Sequence[int], settings: ProcessSettings) -> "ForkedWorker | None":
        """Returns None if this worker has to start cold. *fds* are as for `helper.start`."""
        streams = [fd for fd in (1, 2) if _is_inherited(fd)]
        channel, theirs = Channel.pair()
        with theirs:
            pid = self._ask(Fork(settings, streams), [theirs.fileno(), *fds, *streams])
        if pid is None:
            channel.close()
            return None
        return ForkedWorker(self, pid, channel)

    def reap(self, pid: int) -> int | None:
        """Waits for a worker, and returns its exit code. Until then its PID cannot be another's."""
        return self._ask(Reap(pid))

    def close(self) -> None:
        child, self._child = self._child, None
        timeout = 0 if self.is_loading else 2  # It first runs the exit handlers of its modules.
        self.is_loading = False
        if child is None:
            return
        self.channel.close()
        if os.getpid() == self._launcher:
            if child.wait(timeout) is None:
                system.kill_group(child.pid)  # Its workers have groups of their own.
            child.wait(None)
            if self._cache:
                self._cache.remove()
        self._lifeline.close()

    def _ask(self, message: Fork | Reap, fds: Sequence[int] = ()) -> int | None:
        if self._child is None:
            return None
        self.channel.send(message, fds)
        answer: int | Closed | None = self.channel.receive()
        if isinstance(answer, Closed):
            self._report_death()
            return None
        return answer

    def _report_death(self) -> None:
        assert self._child is not None
        child = self._child
        self.close()
        self._give_up(f"the process that had done the imports {describe_code(child.wait(0))}")

    def _give_up(self, why: str) -> None:
        self.close()
        console.say(f"preload is not used, since {why}. Each task starts a new Python instead.")


class ForkedWorker:
    """Stands in for the `Child` of a worker whose parent is the fork server."""

    def __init__(self, server: ForkServer, pid: int, channel: Channel) -> None:
        self._server, self.pid, self.channel = server, pid, channel
        self._processes = ProcessTree(pid)
        self._code: int | None = None
        self._has_ended = False

    def wait(self, timeout: float | None) -> int | None:
        """Waits if *timeout* is None, and otherwise does not. The code is lost if the server is."""
        if timeout is None and not self._has_ended:
            self._code, self._has_ended = self._server.reap(self.pid), True
            while self._code is None and not self._processes.is_gone():
                time.sleep(0.01)
        return self._code

    def kill(self) -> None:
        if not self._has_ended:
            self._processes.kill()
            system.kill_group(self.pid)


def _is_inherited(fd: int) -> bool:
    with suppress(OSError):
        return os.get_inheritable(fd)
    return False
