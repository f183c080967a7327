"""Warm starts: workers that are forked from a process which has done their imports already."""

import os
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from .._caps import console
from .._os.descriptors import Descriptor
from .._os.native import system
from .child import Child, ending
from .family import Family
from .messages import Channel, Fork, Message, Number, Preload, Ready, Reap, Surroundings, Unsafe


class ForkServer:
    """The launcher's side. Whatever goes wrong with it, workers can still start cold."""

    channel: Channel

    def __init__(self, modules: Sequence[str], surroundings: Surroundings) -> None:
        self.is_loading = False
        self._child: Child | None = None
        self._descriptors: list[Descriptor] = []
        self._launcher = os.getpid()
        if sys.platform != "linux":
            self._give_up("a fork is safe only on Linux")
            return
        ours, theirs = socket.socketpair()
        watched, held = os.pipe()  # As for a worker, the kernel kills it when this closes.
        self.channel = Channel(ours.detach())
        self._descriptors = [self.channel.descriptor, Descriptor(int, held)]
        try:
            fds, env, folder = (theirs.fileno(), watched), surroundings.env, surroundings.folder
            self._child = Child.python("fork_server_main", fds, env=env, cwd=folder, pass_fds=fds)
        except OSError as error:
            self._give_up(f"the process for it could not be started ({error})")
        else:
            self.channel.tell(Preload(modules, surroundings))
            self.is_loading = True
        finally:
            theirs.close()
            os.close(watched)

    def finish_loading(self) -> None:
        """Once its channel can be read."""
        message, self.is_loading = self.channel.hear(), False
        if isinstance(message, Unsafe):
            self._give_up(message.why)
        elif not isinstance(message, Ready):
            self._mourn()

    def fork(self, fds: Sequence[int], surroundings: Surroundings) -> "ForkedWorker | None":
        """*fds* are the arguments of `worker_main`. None if this worker has to start cold."""
        streams = [fd for fd in (1, 2) if _is_inherited(fd)]
        pid = self._ask(Fork(surroundings, streams), [*fds, *streams])
        return ForkedWorker(self, pid) if pid else None

    def reap(self, pid: int) -> int | None:
        """Wait for a worker, and give its exit code. Until then its PID cannot be another's."""
        return self._ask(Reap(pid))

    def close(self) -> None:
        child, self._child = self._child, None
        patience, self.is_loading = 0 if self.is_loading else 2, False
        if child and os.getpid() == self._launcher:
            self.channel.descriptor.close()
            if child.wait(patience) is None:  # It first runs the exit handlers of its modules.
                system.kill_group(child.pid)  # Its workers have groups of their own.
            child.wait(None)
        for descriptor in self._descriptors:
            descriptor.close()

    def _ask(self, message: Message, fds: Sequence[int] = ()) -> int | None:
        if self._child is None:
            return None
        self.channel.tell(message, fds)
        if isinstance(answer := self.channel.hear(), Number):
            return answer.value
        self._mourn()
        return None

    def _mourn(self) -> None:
        assert self._child is not None
        child = self._child
        self.close()
        self._give_up(f"the process that had done the imports {ending(child.wait(0) or 0)}")

    def _give_up(self, why: str) -> None:
        self.close()
        console.say(f"preload is not used, since {why}. Each task starts a new Python instead.")


class ForkedWorker:
    """What `Child` is for a worker that has started cold. Its parent is the fork server."""

    def __init__(self, server: ForkServer, pid: int) -> None:
        self._server, self.pid, self._family = server, pid, Family(pid)
        self._code: int | None = None
        self._has_ended = False

    def wait(self, seconds: float | None) -> int | None:
        """With None it waits, and otherwise it does not. The code is lost if the server is."""
        if seconds is None and not self._has_ended:
            self._code, self._has_ended = self._server.reap(self.pid), True
            while self._code is None and not self._family.is_gone():
                time.sleep(0.01)
        return self._code

    def kill(self) -> None:
        if not self._has_ended:
            self._family.kill()
            system.kill_group(self.pid)


def _is_inherited(fd: int) -> bool:
    with suppress(OSError):
        return os.get_inheritable(fd)
    return False
