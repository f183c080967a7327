"""A fresh process that gets a lease, runs one call, and ends. Both sides of it are here.

The parent sends the request; the worker answers "waiting", then "ready" or "refused"; the parent
sends the call; and the worker answers "returned" or "raised".
"""

from __future__ import annotations

import os
import pickle
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from .._core.request import Request
from .._host.locks import Descriptor
from .._host.native import system
from ..errors import GpuSessionError

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_MAIN = """
import sys
sys.path[:] = [*filter(None, sys.path), sys.argv[1]]  # Not the current folder.
from gpusession.integrations._worker import main
main()
"""

#: In a worker, the way to its parent.
parent: Any = None


class RemoteTraceback(Exception):
    """Set as the cause of a task's exception, so that it prints with it."""


class Worker:
    """With no *request*, the call is left to claim for itself."""

    def __init__(self, request: Request | None, env: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._channel = Descriptor(ours.detach)
            # Never written to. The kernel ends the worker when it closes: see `_die_with_parent`.
            watched, held = os.pipe()
            self._lifeline = Descriptor(lambda: held)
            try:
                fds = theirs.fileno(), watched
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _MAIN, _PACKAGE_PARENT, *map(str, fds)],
                    env=env,
                    stdin=subprocess.DEVNULL,
                    pass_fds=fds,
                    start_new_session=True,  # So that it can be ended with all that it has started.
                )
            except BaseException:
                self._close()
                raise
            finally:
                os.close(watched)
        self.pid = self._process.pid
        self._connection = _Borrowed(self._channel.fd)
        self._answer: tuple[str, Any] | None = None
        with suppress(OSError):
            self._connection.send((request, sys.path, sys.argv))

    def fileno(self) -> int:
        return self._channel.fd

    def send(self, call: bytes) -> None:
        with suppress(OSError):  # Its death is seen when we next read.
            self._connection.send_bytes(call)

    def has_news(self, within: float) -> bool:
        return bool(self._connection.poll(within))

    def receive(self) -> tuple[str, Any]:
        """Its next message, or "ended"."""
        try:
            message: tuple[str, Any] = self._connection.recv()
        except (EOFError, OSError):
            return "ended", None
        if message[0] in ("returned", "raised", "refused"):
            self._answer = message
        return message

    def end(self) -> None:
        import psutil

        # Some, like torchrun's ranks, have left its process group.
        with suppress(psutil.Error):
            for descendant in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    descendant.kill()
        system.kill_group(self._process.pid)
        self._process.wait()
        self._close()

    def outcome(self) -> Any:
        """After `end`: what the call returned. Raises what it raised, or what killed it."""
        if self._answer is None:
            code = self._process.returncode
            how = (
                f"exited with code {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"
            )
            raise GpuSessionError(f"The task's process (pid {self._process.pid}) {how}.")
        kind, content = self._answer
        if kind == "returned":
            return pickle.loads(content)
        pickled, text = content
        try:
            error = pickle.loads(pickled)
        except Exception:
            error = GpuSessionError(f"The task raised {text.strip().splitlines()[-1]}")
        raise error from RemoteTraceback(f"in process {self._process.pid}:\n{text}")

    def _close(self) -> None:
        self._channel.close()
        self._lifeline.close()


class _Borrowed(Connection):
    """Messages on a descriptor that belongs to someone else."""

    def _close(self) -> None:
        pass


def pack(function: Callable[..., Any], args: Any, kwargs: Any) -> bytes:
    import cloudpickle

    return bytes(cloudpickle.dumps((function, args, kwargs)))


def main() -> None:
    global parent

    import faulthandler

    from .. import _session
    from .._host import notice

    channel, lifeline = map(int, sys.argv[2:4])
    for fd in (channel, lifeline):
        os.set_inheritable(fd, False)
    _die_with_parent(lifeline)
    faulthandler.enable()  # A crash then says where.
    # It stays open to the end, since its closing is how the parent knows that we are gone.
    parent = _Borrowed(Descriptor(lambda: channel).fd)
    request, sys.path[:], sys.argv[:] = parent.recv()
    try:
        if request is not None:
            notice.relay = lambda *message: parent.send(("waiting", message))
            _session.open_session(request)
            notice.relay = None
    except Exception as error:
        parent.send(("refused", _describe(error)))
        return
    parent.send(("ready", None))
    call, pid = parent.recv_bytes(), os.getpid()

    import cloudpickle

    try:
        function, args, kwargs = pickle.loads(call)
        answer: tuple[str, Any] = "returned", cloudpickle.dumps(function(*args, **kwargs))
    except BaseException as error:
        if os.getpid() != pid:  # A child that the task forked, on its way out.
            raise
        answer = "raised", _describe(error)
    if os.getpid() == pid:
        sys.stdout and sys.stdout.flush()
        parent.send(answer)


def _describe(error: BaseException) -> tuple[bytes, str]:
    import cloudpickle

    text = "".join(traceback.format_exception(error))
    if not isinstance(error, Exception):  # SystemExit must not end the caller.
        error = GpuSessionError(f"The task raised {error!r}.")
    try:
        return cloudpickle.dumps(error), text
    except Exception:
        return b"", text


def _die_with_parent(lifeline: int) -> None:
    """Have the kernel kill our process group when the pipe closes. No thread has to be alive."""
    if sys.platform == "win32":
        raise NotImplementedError("no worker is started on Windows")
    import fcntl

    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    else:
        signal.signal(signal.SIGIO, lambda *_: os.killpg(0, signal.SIGKILL))
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        os.read(lifeline, 1)
        os._exit(1)  # The parent died before we were listening.


def _signal_name(number: int) -> str:
    with suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"
