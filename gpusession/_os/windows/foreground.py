"""A command that cannot outlive us, since Windows lets no child inherit the lock of our lease."""

import ctypes
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from . import api, system

assert sys.platform == "win32"

_EXTENDED_LIMITS = 9
#: Without the first, a program that asks to start a child outside the job would fail to start it.
_MAY_BREAK_AWAY, _KILL_ON_CLOSE = 0x800, 0x2000


class Foreground:
    """The command shares our console, so Ctrl-C and Ctrl-Break reach it by themselves."""

    def __init__(self, words: Sequence[str], keep_open: Sequence[int]) -> None:
        # We join the job ourselves, so that the command is in it from its first instruction. Ours
        # is the only handle, and the kernel closes it however we end.
        self._job = api.create_job(None, None)
        api.assign_to_job(self._job, api.CURRENT_PROCESS)
        self._limit(_MAY_BREAK_AWAY | _KILL_ON_CLOSE)
        #: When each signal has last come, by the monotonic clock.
        self.signals: dict[int, float] = {}
        # Our exit would cut its clean-up short.
        self._handlers = {
            number: signal.signal(number, self._on_signal)
            for number in (signal.SIGINT, signal.SIGBREAK)
        }
        try:
            # Handles stay open, for what the shell has redirected.
            self.process = subprocess.Popen([system.program(words[0]), *words[1:]], close_fds=False)
        except OSError:
            self._limit(_MAY_BREAK_AWAY)
            raise

    def close(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self.process.poll() is not None:  # What it has left running is its own affair.
            self._limit(_MAY_BREAK_AWAY)

    def _on_signal(self, number: int, frame: object) -> None:
        self.signals[number] = time.monotonic()

    def _limit(self, flags: int) -> None:
        limits = api.JobLimits()
        limits.basic.flags = flags
        api.set_job_information(
            self._job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
        )
