"""Whether a command that we have run could be given the same input once more."""

import fcntl
import os
import select
import signal
import stat
import struct
import sys
import termios
from contextlib import suppress

assert sys.platform != "win32"


class Inputs:
    """The files and pipes that a command will inherit from us for reading."""

    def __init__(self) -> None:
        #: By a copy of its descriptor, each file's position and the bytes that wait in each pipe.
        self._files: dict[int, int] = {}
        self._pipes: dict[int, int] = {}
        self._listeners: list[int] = []
        self._more_has_come = False
        for fd in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                access = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
                if os.get_inheritable(fd) and (fd == 0 or access == os.O_RDONLY):
                    self._watch(fd)

    def rewind(self) -> bool:
        """Seek each file back. Return False if something may have been read from a pipe."""
        for fd, position in self._files.items():
            os.lseek(fd, position, os.SEEK_SET)
        unread = all(_waiting(fd) == before for fd, before in self._pipes.items())
        return unread and not self._more_has_come

    def _watch(self, fd: int) -> None:
        mode = os.fstat(fd).st_mode
        if stat.S_ISREG(mode):
            self._files[os.dup(fd)] = os.lseek(fd, 0, os.SEEK_CUR)
        elif stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            self._listen(fd)
            self._pipes[os.dup(fd)] = _waiting(fd)

    def _listen(self, fd: int) -> None:
        """Have the kernel signal new bytes, since those that come and are read leave no trace."""
        poller = select.poll()
        poller.register(fd)
        if any(events & select.POLLHUP for _, events in poller.poll(0)):  # No more can come.
            return
        try:
            signal.signal(signal.SIGIO, self._on_input)
            self._listeners.append(os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_NONBLOCK))
            fcntl.fcntl(self._listeners[-1], fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(self._listeners[-1], fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        except OSError:
            self._more_has_come = True

    def _on_input(self, number: int, frame: object) -> None:
        self._more_has_come = True
        while self._listeners:
            os.close(self._listeners.pop())


def _waiting(fd: int) -> int:
    return int(struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0])
