"""A process that we have started, and how it is ended with all that it has started in turn."""

from __future__ import annotations

import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .._os.native import system


class Child:
    def __init__(self, process: subprocess.Popen[bytes], *, leads_group: bool = False) -> None:
        self._process, self._leads_group = process, leads_group
        self.pid = process.pid

    @staticmethod
    def detached(words: Sequence[str], **options: Any) -> Child:
        """Start a process with no terminal and no input. The options are those of `Popen`."""
        words = [system.program(words[0]), *words[1:]]
        process = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, start_new_session=True, **options
        )
        return Child(process, leads_group=True)

    def wait(self, seconds: float | None) -> int | None:
        """Its exit code, negative for a signal; or None if it is still running."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode

    def kill(self, *, grace: float = 0) -> None:
        """With a *grace* in seconds, the process and its descendants are first asked to end."""
        if self._process.returncode is not None:  # Its PID may be another's by now.
            return
        import psutil

        family: list[psutil.Process] = []
        with suppress(psutil.Error):  # Some, like torchrun's ranks, have left its process group.
            family = psutil.Process(self.pid).children(recursive=True)
        if grace:
            deadline = time.monotonic() + grace
            self._process.terminate()
            for process in family:
                with suppress(psutil.Error):
                    process.terminate()
            self.wait(grace)
            psutil.wait_procs(family, max(0, deadline - time.monotonic()))
        if self._leads_group:
            system.kill_group(self.pid)
        self._process.kill()
        for process in family:
            with suppress(psutil.Error):
                process.kill()


def ending(code: int) -> str:
    """How a process with this exit code ended, in words."""
    if code >= 0:
        return f"exited with code {code}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"
