"""NVML in another process. Once a process is locked for parking, its own calls to NVML block."""

import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from .._os import helper
from .._os.descriptors import Descriptor
from ..errors import GpuSessionError
from .nvml import Nvml, Unavailable


class Relay:
    """Answers for the methods of `Nvml`. Its process is started again if it has been killed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: Descriptor | None = None

    def __call__(self, method: str, *arguments: object) -> Any:
        with self._lock:
            for _ in range(2):
                try:
                    return self._ask(method, arguments)
                except BaseException as error:  # After Ctrl-C, its answer would go to another.
                    self._end()
                    if not isinstance(error, (OSError, EOFError)):
                        raise
        raise GpuSessionError("The process that reads the GPU for a parked session has failed.")

    def close(self) -> None:
        with self._lock:
            self._end()

    def _ask(self, method: str, arguments: tuple[object, ...]) -> Any:
        channel = self._channel or self._start()
        os.write(channel.fd, pickle.dumps((method, arguments)))
        with open(channel.fd, "rb", closefd=False) as answers:
            return pickle.load(answers)

    def _start(self) -> Descriptor:
        path = filter(os.path.isabs, sys.path)
        self._channel, self._process = helper.start("_gpu.relay", path=path)
        return self._channel

    def _end(self) -> None:
        if self._channel:
            self._channel.close()
        if self._process:
            self._process.kill()
            self._process.wait()
        self._channel = self._process = None


def main() -> None:
    gpus = Nvml()
    with suppress(EOFError, OSError, Unavailable), open(0, "wb", closefd=False) as answers:
        gpus.cards()
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            pickle.dump(getattr(gpus, method)(*arguments), answers)
            answers.flush()
