"""A command that is run so that it cannot tell that we stand between it and the shell."""

from __future__ import annotations

import errno
import fcntl
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

assert sys.platform != "win32"

_RELAYED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")


class Command:
    """It shares our process group and terminal, so Ctrl-C, Ctrl-Z and debuggers just work."""

    def __init__(self, words: Sequence[str], keep_open: Sequence[int]) -> None:
        # Out of the way of a script's own `exec 6>log`.
        copies = [fcntl.fcntl(fd, fcntl.F_DUPFD, 100) for fd in keep_open]
        self._received: list[int] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._canary: subprocess.Popen[bytes] | None = None
        self._relaying = False
        for number in (getattr(signal, name) for name in _RELAYED):
            if (
                signal.getsignal(number) != signal.SIG_IGN
            ):  # As under nohup. The command inherits it.
                signal.signal(number, self._on_signal)
        try:
            self._process = _start(words)
        finally:
            for fd in copies:
                os.close(fd)
        self.pid = self._process.pid
        self._relay()  # Whatever came before there was a command to receive it.
        self._canary = _canary()
        # Our copies would hide it from the other end of a pipe when the command closes its own.
        null = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1):
            if fd not in keep_open:
                os.dup2(null, fd)

    def __enter__(self) -> Command:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._dismiss_canary()

    def wait(self, seconds: float) -> int | None:
        """Its exit code, negative for a signal; or None if it is still running."""
        assert self._process is not None
        try:
            return self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None

    def end(self, grace: float = 10) -> int:
        """End the command and its descendants, all of which we started."""
        import psutil

        assert self._process is not None
        family: list[psutil.Process] = []
        with suppress(psutil.Error):
            family = psutil.Process(self.pid).children(recursive=True)
        deadline = time.monotonic() + grace
        self._process.terminate()
        for process in family:
            with suppress(psutil.Error):
                process.terminate()
        self.wait(grace)
        self._process.kill()
        for process in psutil.wait_procs(family, max(0, deadline - time.monotonic()))[1]:
            with suppress(psutil.Error):
                process.kill()
        return self._process.wait()

    def _on_signal(self, number: int, frame: object) -> None:
        self._received.append(number)
        if self._process is not None:
            self._relay()

    def _relay(self) -> None:
        if self._relaying:  # A handler can interrupt a handler.
            return
        self._relaying = True
        try:
            while self._received:
                number = self._received.pop(0)
                if not self._went_to_the_group(number) and self._process.returncode is None:  # type: ignore[union-attr]
                    with suppress(OSError):
                        os.kill(self.pid, number)
        finally:
            self._relaying = False

    def _went_to_the_group(self, number: int) -> bool:
        """Ctrl-C reaches the command by itself, and a second copy would cut its clean-up short.

        A signal does not say who else got it, so an idle process in the group stands witness.
        """
        if self._canary is None:
            return False
        try:
            died_of = -self._canary.wait(0.05)
        except subprocess.TimeoutExpired:
            return False
        self._dismiss_canary()
        self._canary = _canary()
        with suppress(OSError):
            return died_of == number and os.getpgid(self.pid) == os.getpgrp()
        return True

    def _dismiss_canary(self) -> None:
        canary, self._canary = self._canary, None
        if canary is not None:
            canary.kill()
            canary.communicate()


def _start(words: Sequence[str]) -> subprocess.Popen[bytes]:
    _undo_locale_coercion()
    # Descriptors stay open, for the lease and for what the shell has opened, as in `<(...)`.
    try:
        return subprocess.Popen(words, close_fds=False)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    import shutil

    script = shutil.which(words[0]) or words[0]  # With no `#!` line, a shell runs it itself.
    return subprocess.Popen(["/bin/sh", script, *words[1:]], close_fds=False)


def _undo_locale_coercion() -> None:
    """Under the C locale Python sets LC_CTYPE for itself. The command must not inherit that."""
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = dict(item.partition(b"=")[::2] for item in file.read().split(b"\0"))
        os.environb.pop(b"LC_CTYPE", None)
        if b"LC_CTYPE" in given:
            os.environb[b"LC_CTYPE"] = given[b"LC_CTYPE"]


def _canary() -> subprocess.Popen[bytes] | None:
    """It ends with us, when its input does."""
    null = subprocess.DEVNULL
    try:
        words = ["/bin/sh", "-c", "ulimit -c 0; read line"]
        return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=null, stderr=null)
    except OSError:
        return None
