"""A command that cannot outlive us, since Windows lets no child inherit the lock of our lease."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from . import api, system

assert sys.platform == "win32"

_EXTENDED_LIMITS = 9
#: Without the first, a program that asks to start a child outside the job would fail to start it.
_MAY_BREAK_AWAY, _KILL_ON_CLOSE = 0x800, 0x2000


class Command:
    """It shares our console, so Ctrl-C and Ctrl-Break reach it by themselves."""

    def __init__(self, words: Sequence[str], keep_open: Sequence[int]) -> None:
        # We join the job ourselves, so that the command is in it from its first instruction. Ours
        # is the only handle, and the kernel closes it however we end.
        self._job = api.create_job(None, None)
        api.assign_to_job(self._job, api.CURRENT_PROCESS)
        self._limit(_MAY_BREAK_AWAY | _KILL_ON_CLOSE)
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda *_: None)  # Our exit would cut its clean-up short.
        try:
            # Handles stay open, for what the shell has redirected.
            self._process = subprocess.Popen(
                [system.program(words[0]), *words[1:]], close_fds=False
            )
        except OSError:
            self._limit(_MAY_BREAK_AWAY)
            raise
        self.pid = self._process.pid
        # Our copies would hide it from the other end of a pipe when the command closes its own.
        null = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1):
            if fd not in keep_open:
                os.dup2(null, fd)

    def __enter__(self) -> Command:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._process.poll() is not None:  # What it has left running is its own affair.
            self._limit(_MAY_BREAK_AWAY)

    def wait(self, seconds: float) -> int | None:
        """Its exit code, or None if it is still running."""
        try:
            return self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None

    def end(self) -> int:
        """End the command and its descendants. Windows has no way to ask them politely."""
        system.kill_group(self.pid)
        return self._process.wait()

    def _limit(self, flags: int) -> None:
        limits = api.JobLimits()
        limits.basic.flags = flags
        api.set_job_information(
            self._job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
        )
