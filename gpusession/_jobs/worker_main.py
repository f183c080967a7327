"""What runs in a worker process.

Packages that a task might also use are imported only once the launcher's `sys.path` is in place.
"""

import faulthandler
import fcntl
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress

from .._boot import _gpusession_tracing as tracing
from .._caps import driver
from .._claim.caller import Caller
from .._claim.grant import Grant
from .._claim.notice import Notice
from .._claim.process import PROCESS
from .._history.folder import JOB_VARIABLE, take_reports
from .._os import processes
from .._session import open_session
from ..errors import GpuSessionError
from .import_costs import ImportTimer
from .messages import (
    Answer,
    Call,
    Channel,
    GaveBack,
    Parcel,
    Raised,
    Ready,
    Refused,
    Returned,
    Start,
    Waiting,
)

assert sys.platform != "win32"

_FEWER_QUEUES = {"CUDA_DEVICE_MAX_CONNECTIONS": "2", "CUDA_DEVICE_MAX_COPY_CONNECTIONS": "1"}


class _RelayedNotice(Notice):
    """The launcher decides whether to show it, so that several workers do not all speak."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._sent = "", ""

    def show(self, headline: str, details: Sequence[str], brief: str) -> None:
        if self._sent != (headline, brief):
            self._sent = headline, brief
            self._channel.tell(Waiting(headline, details, brief))


class _Launcher(Caller):
    """Ctrl-Z stops the launcher alone, since its workers have process groups of their own."""

    def __init__(self, notice: Notice, pid: int) -> None:
        super().__init__(notice)
        self._pid = pid

    def is_stopped(self) -> bool:
        return processes.stat(self._pid).stopped


def main(*fds: str) -> None:
    channel_fd, lifeline, parcel_fd = map(int, fds)
    serve(channel_fd, lifeline, parcel_fd, path_around=None)


def serve(
    channel_fd: int, lifeline: int, parcel_fd: int, path_around: tuple[list[str], list[str]] | None
) -> None:
    """In a warm start, *path_around* is what the preloaded modules have added to `sys.path`."""
    for fd in (channel_fd, lifeline, parcel_fd):
        os.set_inheritable(fd, False)
    die_with_launcher(lifeline)
    faulthandler.enable()  # A crash then says where.
    PROCESS.is_worker = True
    tracing.allow_here_and_in_forks()
    # It stays open to the end, since its closing is how the launcher knows that we are gone.
    channel, parcel = Channel(channel_fd), Parcel(parcel_fd)
    start = channel.hear()
    if not isinstance(start, Start):
        return
    before, after = path_around or ([], [])
    sys.path[:], sys.argv[:] = [*before, *start.path, *after], start.argv
    launcher = _Launcher(_RelayedNotice(channel), start.launcher)
    try:
        session = start.request and open_session(start.request, launcher)
        channel.tell(_ready())
        while not channel.poll(0.5):
            if start.request and session and launcher.is_stopped():  # Just after the grant.
                session.release()
                channel.tell(GaveBack())
                channel.poll(None)  # Or the call could overwrite a refusal in the parcel.
                session = open_session(start.request, launcher)
                channel.tell(_ready())
    except Exception as error:
        parcel.put([_describe(error)])
        channel.tell(Refused())
        return
    if isinstance(call := channel.hear(), Call):
        if path_around:
            _ask_for_fewer_queues()
        _answer(call, channel, parcel)


def _ask_for_fewer_queues() -> None:
    """The driver sets up one context at a time, and spends half of that time on its work queues.

    Two for kernels is what a client of MPS gets. A task on several GPUs needs more, to overlap its
    communication, and one with a whole GPU keeps nobody else waiting.
    """
    lease = PROCESS.state.lease
    shares_one_gpu = lease and len(lease.record.parts) == 1 and not lease.record.size.whole
    if shares_one_gpu and not driver.finds_mps() and os.environ.keys().isdisjoint(_FEWER_QUEUES):
        os.environ.update(_FEWER_QUEUES)


def _ready() -> Ready:
    lease = PROCESS.state.lease
    return Ready(lease.summary(), lease.record) if lease else Ready({})


def _answer(call: Call, channel: Channel, parcel: Parcel) -> None:
    import cloudpickle

    from . import packing

    pid, grant = os.getpid(), PROCESS.state.grant
    os.environ.update({JOB_VARIABLE: call.token} if call.token else {})
    answer: Returned | Raised
    failure, began, timer = None, time.monotonic(), ImportTimer()
    try:
        function, args, kwargs = packing.unpack(parcel.take())
        first = [channel] if call.with_channel else []
        answer, content = Returned(), cloudpickle.dumps(function(*first, *args, **kwargs))
    except BaseException as error:
        if os.getpid() != pid:  # A child that the task forked, on its way out.
            raise
        answer, content, failure = Raised(), _describe(error), error
    if os.getpid() == pid:
        answer.seconds, answer.imports = time.monotonic() - began, timer.seconds
        for stream in (sys.stdout, sys.__stdout__):
            with suppress(BaseException):  # The task may have closed it, or put anything there.
                stream.flush()  # type: ignore[union-attr]
        parcel.put([content])
        if isinstance(answer, Raised):
            answer.kind = type(failure).__name__
        with suppress(Exception):  # Nothing may cost the task its answer.
            if grant:
                _take_stock(grant, answer, failure, call.token)
        channel.tell(answer)


def _take_stock(
    grant: Grant, answer: Answer, error: BaseException | None, token: str | None
) -> None:
    """While the lease still stands, so that the waiters which its end wakes are sized by it."""
    from .._claim.lessons import lesson_of, outcome_of
    from .._history.record import Record
    from .aftermath import Aftermath

    assert grant.lease is not None
    aftermath = Aftermath(take_reports(token) if token else b"")
    grant.lease.meter.reported = aftermath.marks()
    grant.lease.meter.read(grant.lease.record)
    answer.summary = grant.lease.summary()
    outcome = outcome_of(error, grant)
    if isinstance(answer, Raised):
        # A task that only runs a command ends with an error that merely passes the command's on.
        relayed = answer.kind == "CalledProcessError" and aftermath.ran_out_of_memory(1, grant)
        answer.ran_out_of_memory = outcome == "out_of_memory" or relayed
        answer.deserves_more = answer.ran_out_of_memory and grant.could_have_more
        outcome = "out_of_memory" if answer.ran_out_of_memory else "other"
    record = Record()
    record.lesson = lesson_of(grant, outcome, aftermath.largest_part())
    record.teach_now()


def _describe(error: BaseException) -> bytes:
    import cloudpickle

    text = "".join(traceback.format_exception(error))
    if not isinstance(error, Exception):  # SystemExit must not end the caller.
        error = GpuSessionError(f"The task raised {error!r}.")
    try:
        return pickle.dumps((cloudpickle.dumps(error), text))
    except BaseException:
        return pickle.dumps((b"", text))


def die_with_launcher(lifeline: int) -> None:
    """Have the kernel kill our process group when the pipe closes. No thread has to be alive."""
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    else:
        signal.signal(signal.SIGIO, lambda *_: os.killpg(0, signal.SIGKILL))
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        os.read(lifeline, 1)
        os._exit(1)  # The launcher died before we were listening.
