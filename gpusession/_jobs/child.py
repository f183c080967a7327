"""A process that we have started, and how it is ended with all that it has started in turn."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._os.descriptors import Descriptor
from .._os.native import system

_MAIN = """
import sys
sys.path[:] = [*filter(None, sys.path), sys.argv[1]]  # Not the current folder.
from gpusession._jobs.{} import main
main(*sys.argv[2:])
"""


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

    @staticmethod
    def python(
        module: str, arguments: Sequence[object], *, orphan: bool = False, **options: Any
    ) -> Child:
        """Start the function `main` of one of the modules in this folder.

        An *orphan* forks at once, and the process that we have started ends.
        """
        home = Path(__file__).absolute().parents[2]
        code = "import os; os.fork() and os._exit(0)" * orphan + _MAIN.format(module)
        words = [sys.executable, "-c", code, *map(str, [home, *arguments])]
        return Child.detached(words, **options)

    def wait(self, seconds: float | None) -> int | None:
        """Its exit code, negative for a signal; or None if it is still running."""
        if sys.platform == "linux" and seconds and self._process.returncode is None:
            # Popen looks only every 50 ms, and the next job is waiting for this one's end.
            with suppress(AttributeError, OSError), Descriptor(os.pidfd_open, self.pid) as process:
                poller = select.poll()
                poller.register(process.fd)
                poller.poll(seconds * 1000)
                seconds = 0
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode

    def kill(self) -> None:
        """Kill it and its descendants. Some, like torchrun's ranks, have left its process group."""
        if self._process.returncode is None:  # Otherwise its PID may be another's by now.
            from .family import Family

            Family(self.pid).kill()
            if self._leads_group:
                system.kill_group(self.pid)
            self._process.kill()


def ending(code: int) -> str:
    """How a process with this exit code ended, in words."""
    if code >= 0:
        return f"exited with code {code}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"
