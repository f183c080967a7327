"""A pipe to which nothing is written. The kernel kills a worker when its launcher's end closes."""

import os
import signal
import sys
from contextlib import suppress

from .._os.descriptors import Descriptor


def create() -> tuple[Descriptor, Descriptor]:
    """Returns the end that the launcher keeps, and the end that it passes on."""
    watched, held = os.pipe()
    return Descriptor(int, held), Descriptor(int, watched)


def die_with_launcher(fd: int) -> None:
    """Has this process's group killed when the pipe closes. No thread has to be alive for that."""
    if sys.platform == "win32":
        raise NotImplementedError
    import fcntl

    os.set_inheritable(fd, False)
    if sys.platform == "linux":
        fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
    else:
        signal.signal(signal.SIGIO, lambda *_: os.killpg(0, signal.SIGKILL))
        fcntl.fcntl(fd, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        os.read(fd, 1)
        os._exit(1)  # The launcher died before we were listening.
