"""NVML in another process. Once a process is locked for parking, its own calls to NVML block."""

import os
import sys
import threading
from contextlib import suppress
from typing import Any

from .._os import helper
from .._os.channel import Channel, Closed
from ..errors import GpuSessionError
from .nvml import Nvml, Unavailable


class Relay:
    """Answers for the methods of `Nvml`. Its process is started again if it has been killed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._helper: helper.Helper | None = None

    def __call__(self, method: str, *arguments: object) -> Any:
        with self._lock:
            for _ in range(2):
                try:
                    result = self._ask(method, arguments)
                except OSError:
                    result = Closed()
                except BaseException:  # After Ctrl-C, its result would go to another call.
                    self._end()
                    raise
                if not isinstance(result, Closed):
                    return result
                self._end()
        raise GpuSessionError("The process that reads the GPU for a parked session has failed.")

    def close(self) -> None:
        with self._lock:
            self._end()

    def _ask(self, method: str, arguments: tuple[object, ...]) -> Any:
        if self._helper is None:
            self._helper = helper.start("_gpu.relay", only_path=filter(os.path.isabs, sys.path))
        self._helper.channel.send((method, arguments))
        return self._helper.channel.receive()

    def _end(self) -> None:
        if self._helper:
            self._helper.channel.close()
            self._helper.process.kill()
            self._helper.process.wait()
        self._helper = None


def serve(channel_fd: str) -> None:
    _serve_on(Channel(int(channel_fd)))


def main() -> None:
    """A notebook of release 46dd17f starts this function. See `gpusession._jobs`."""
    from .._jobs.old_channels import BarePickles

    _serve_on(BarePickles())


def _serve_on(channel: Channel) -> None:
    gpus = Nvml()
    with suppress(Unavailable):
        gpus.cards()
        while not isinstance(call := channel.receive(), Closed):
            method, arguments = call
            channel.send(getattr(gpus, method)(*arguments))
