"""Starting a command so that it cannot tell that we stand between it and the shell."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..._boot import _gpusession_tracing as tracing

assert sys.platform != "win32"

_RELAYED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")


class Foreground:
    """The command shares our process group and terminal, so Ctrl-C, Ctrl-Z and debuggers work."""

    def __init__(self, argv: Sequence[str], keep_open: Sequence[int]) -> None:
        #: When each signal has last come, by the monotonic clock.
        self.signals: dict[int, float] = {}
        #: The signals that have yet to be passed on.
        self._received: list[int] = []
        self._canary: subprocess.Popen[bytes] | None = None
        self._relaying = True  # Signals are kept until there is a command to receive them.
        self._handlers: dict[int, Any] = {}
        for number in (getattr(signal, name) for name in _RELAYED):
            # One that is ignored, as under nohup, stays ignored for the command.
            if signal.getsignal(number) != signal.SIG_IGN:
                self._handlers[number] = signal.signal(number, self._on_signal)
        undo_locale_coercion()
        self.process = start_program(argv, keep_open)
        self._relaying = False
        self._relay()
        self._canary = _canary()

    def close(self) -> None:
        canary, self._canary = self._canary, None
        if canary:
            canary.kill()
            _end(canary)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _on_signal(self, number: int, frame: object) -> None:
        self.signals[number] = time.monotonic()
        self._received.append(number)
        self._relay()

    def _relay(self) -> None:
        if self._relaying:  # A handler can interrupt a handler.
            return
        self._relaying = True
        try:
            while self._received:
                number = self._received.pop(0)
                if not self._went_to_the_group(number) and self.process.returncode is None:
                    with suppress(OSError):
                        os.kill(self.process.pid, number)
        finally:
            self._relaying = False

    def _went_to_the_group(self, number: int) -> bool:
        """Returns whether the command has had this signal too, as it has Ctrl-C.

        A second copy would cut its clean-up short. A signal does not say who else got it, so
        we see whether it killed the canary, which is an idle process in the same group.
        """
        if (canary := self._canary) is None:
            return False
        with suppress(subprocess.TimeoutExpired):  # systemd signals one process after another.
            canary.wait(0.05)
        self._canary = _canary()
        # On a busy machine it may not have had the CPU to die yet. So we see how it ends.
        if _end(canary) != -number:
            return False
        with suppress(OSError):
            return os.getpgid(self.process.pid) == os.getpgrp()
        return True


def start_program(
    argv: Sequence[str], keep_open: Sequence[int], **options: Any
) -> subprocess.Popen[bytes]:
    """Starts a program as a shell would. It inherits our descriptors too, as `<(...)` needs."""
    # Out of the way of a script's own `exec 6>log`, but below 64. From there on Linux has to
    # enlarge the table of descriptors, which takes over 10 ms in a process with threads.
    copies = [fcntl.fcntl(fd, fcntl.F_DUPFD, 40) for fd in keep_open]
    if tracing.allow(0):  # This names nobody. It only shows whether the kernel has that rule.
        options["preexec_fn"] = tracing.allow
    try:
        return subprocess.Popen(argv, close_fds=False, **options)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        script = shutil.which(argv[0]) or argv[0]  # With no `#!` line, a shell runs it itself.
        return subprocess.Popen(["/bin/sh", script, *argv[1:]], close_fds=False, **options)
    finally:
        for fd in copies:
            os.close(fd)


def undo_locale_coercion() -> None:
    """Takes back the LC_CTYPE that Python sets under the C locale, so no command inherits it."""
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = dict(item.partition(b"=")[::2] for item in file.read().split(b"\0"))
        os.environb.pop(b"LC_CTYPE", None)
        if b"LC_CTYPE" in given:
            os.environb[b"LC_CTYPE"] = given[b"LC_CTYPE"]


def _canary() -> subprocess.Popen[bytes] | None:
    """Starts an idle process in our group. It ends with us, when its input does."""
    null = subprocess.DEVNULL
    try:
        argv = ["/bin/sh", "-c", "ulimit -c 0; read line"]
        return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=null, stderr=null)
    except OSError:
        return None


def _end(canary: subprocess.Popen[bytes]) -> int:
    """Closes its input, and returns its exit code. A signal that it has been sent comes first."""
    try:
        canary.communicate(timeout=3)
    except subprocess.TimeoutExpired:  # It has been stopped.
        canary.kill()
    return canary.wait()
