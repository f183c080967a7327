"""A process that we have started, and how it is ended with all that it has started in turn."""

from __future__ import annotations

import os
import select
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .._os.descriptors import Descriptor
from .._os.native import system


class Child:
    def __init__(self, process: subprocess.Popen[bytes], *, leads_group: bool = False) -> None:
        self._process, self._leads_group = process, leads_group
        self.pid = process.pid

    @staticmethod
    def without_terminal(argv: Sequence[str], **options: Any) -> Child:
        """Starts a process with no terminal and no input. The options are those of `Popen`."""
        argv = [system.program(argv[0]), *argv[1:]]
        process = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, start_new_session=True, **options
        )
        return Child(process, leads_group=True)

    def wait(self, timeout: float | None) -> int | None:
        """Returns its exit code, which is negative for a signal, or None if it is still running."""
        if sys.platform == "linux" and timeout and self._process.returncode is None:
            # Popen looks only every 50 ms, and the next job is waiting for this one's end.
            with suppress(AttributeError, OSError), Descriptor(os.pidfd_open, self.pid) as process:
                poller = select.poll()
                poller.register(process.fd)
                poller.poll(timeout * 1000)
                timeout = 0
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        return self._process.returncode

    def kill(self) -> None:
        """Kills it and its descendants. Some, like torchrun's ranks, have left its group."""
        if self._process.returncode is None:  # Otherwise its PID may be another's by now.
            from .._os.process_tree import ProcessTree

            ProcessTree(self.pid).kill()
            if self._leads_group:
                system.kill_group(self.pid)
            self._process.kill()
