"""Holding other processes' threads still, with ptrace. All calls must come from one thread.

A signal would not do, since it stops every thread of a process and any `SIGCONT` undoes it.
"""

import ctypes
import os
import platform
import signal
import sys
import time
from collections.abc import Container
from contextlib import suppress

from .._os import processes

assert sys.platform == "linux"

_DETACH, _SEIZE, _INTERRUPT = 17, 0x4206, 0x4207
_ALL_THREADS = 0x40000000  # __WALL
_TGKILL = {"x86_64": 234, "aarch64": 131}.get(platform.machine(), -1)
#: Seconds that a thread may take to stop. One that waits for a slow disk stops only afterwards.
_STOP_TIMEOUT = 5

_libc = ctypes.CDLL(None, use_errno=True)


class HeldThreads:
    def __init__(self) -> None:
        #: The PID of each thread, and the signal that it was about to take when it stopped.
        self._threads: dict[int, int] = {}
        self._signals: dict[int, int] = {}

    @property
    def pids(self) -> set[int]:
        return set(self._threads.values())

    def take(self, pid: int, *, but: Container[int] = ()) -> None:
        """Raises `PermissionError` without the right to trace, and `TimeoutError`."""
        while new := [t for t in _threads_of(pid) if t not in self._threads and t not in but]:
            for thread in new:
                try:
                    _ptrace(_SEIZE, thread)
                    self._threads[thread] = pid
                    _ptrace(_INTERRUPT, thread)
                except OSError:
                    if not processes.stat(thread).gone:
                        raise
            deadline = time.monotonic() + _STOP_TIMEOUT
            while any(t not in self._signals and not processes.stat(t).gone for t in new):
                if time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(0.0005)
                self.notice_changes()

    def notice_changes(self) -> None:
        """A traced process that has died stays hidden from its parent until this is called."""
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | _ALL_THREADS))[0]:
                thread, status = found
                if os.WIFSTOPPED(status):
                    self._signals[thread] = 0 if status >> 16 else os.WSTOPSIG(status)
                else:
                    self._threads.pop(thread, None)
                    self._signals.pop(thread, None)

    def outlast_us(self, *, but: Container[int]) -> None:
        """Queue a `SIGSTOP` for each thread. If we die, it takes that before it runs a step."""
        for thread, pid in self._threads.items():
            if thread not in but:
                _libc.syscall(_TGKILL, pid, thread, signal.SIGSTOP)

    def let_go(self, thread: int) -> None:
        number = self._signals.pop(thread, 0)
        if self._threads.pop(thread, None):
            with suppress(OSError):
                _ptrace(_DETACH, thread, 0 if number == signal.SIGSTOP else number)

    def let_all_go(self) -> None:
        for thread in list(self._threads):
            self.let_go(thread)


def _threads_of(pid: int) -> list[int]:
    with suppress(OSError):
        threads = map(int, os.listdir(f"/proc/{pid}/task"))
        return [thread for thread in threads if not processes.stat(thread).gone]
    return []


def _ptrace(request: int, thread: int, data: int = 0) -> None:
    if _libc.ptrace(request, thread, None, ctypes.c_void_p(data)) != 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
