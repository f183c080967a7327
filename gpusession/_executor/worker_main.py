"""What runs in a worker process.

Packages that a task might also use are imported only once the launcher's `sys.path` is in place.
"""

import faulthandler
import functools
import os
import pickle
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .._boot import _gpusession_tracing as tracing
from .._boot._gpusession_reports import JOB_ID_VARIABLE, JOB_VARIABLE
from .._caps import driver
from .._claim import endings
from .._claim.caller import Caller
from .._claim.notice import Notice
from .._claim.process import PROCESS
from .._core.lifecycle import Ending
from .._core.model import Lease
from .._launch.lease_handle import OwnLease
from .._launch.reports import Output, Reports
from .._os import processes
from .._os.channel import Channel
from .._os.files import current_folder
from .._store import memory_samples
from ..errors import GpuSessionError
from . import compilation_cache, output
from .import_costs import ImportTimer
from .lifeline import die_with_launcher
from .messages import Call, GaveBack, Ready, Refused, Result, SharedFile, Start, Waiting

_FEWER_QUEUES = {"CUDA_DEVICE_MAX_CONNECTIONS": "2", "CUDA_DEVICE_MAX_COPY_CONNECTIONS": "1"}


class PreloadedPath(NamedTuple):
    """What preloaded modules have put before and after the launcher's `sys.path`."""

    before: list[str]
    after: list[str]


class _RelayedNotice(Notice):
    """The launcher decides whether to show it, so that several workers do not all speak."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._sent = "", ""

    def show(self, headline: str, details: Sequence[str], brief: str) -> None:
        if self._sent != (headline, brief):
            self._sent = headline, brief
            self._channel.send(Waiting(headline, details, brief))


class _Launcher(Caller):
    """Ctrl-Z stops the launcher alone, since its workers have process groups of their own."""

    def __init__(self, notice: Notice, pid: int) -> None:
        super().__init__(notice)
        self._pid = pid

    def is_stopped(self) -> bool:
        return processes.stat(self._pid).stopped


def serve(*fds: str | int, preloaded: PreloadedPath | None = None) -> None:
    """Claims a lease, and runs one call under it. *preloaded* is given in a warm start."""
    channel_fd, lifeline, file_fd = map(int, fds)
    die_with_launcher(lifeline)
    os.set_inheritable(file_fd, False)
    faulthandler.enable()  # A crash then says where.
    PROCESS.is_worker = True
    tracing.allow_here_and_in_forks()
    # It stays open to the end, since its closing is how the launcher knows that we are gone.
    channel, file = Channel(channel_fd), SharedFile(file_fd)
    start = channel.receive()
    if not isinstance(start, Start):
        return
    before, after = preloaded or ([], [])
    sys.path[:], sys.argv[:] = [*before, *start.path, *after], start.argv
    launcher = _Launcher(_RelayedNotice(channel), start.launcher)
    try:
        lease = OwnLease(start.request, launcher) if start.request else None
    except Exception as error:
        file.put([_pickle_error(error)])
        channel.send(Refused())
        return
    channel.send(Ready(lease.record, lease.figures()) if lease else Ready())
    while not channel.poll(0.5):
        if lease and launcher.is_stopped():
            lease.release()
            channel.send(GaveBack())
            return
    call = channel.receive()
    if not isinstance(call, Call):
        return
    if start.folder and current_folder() is None:
        with suppress(OSError):  # It was deleted during the wait, and may have been made again.
            os.chdir(start.folder)
    if preloaded and lease:
        _ask_for_fewer_queues(lease.record)
    _run(call, channel, file, lease)


def _ask_for_fewer_queues(lease: Lease) -> None:
    """The driver sets up one context at a time, and spends half of that time on its work queues.

    Two for kernels is what a client of MPS gets. A task on several GPUs needs more, to overlap its
    communication, and one with a whole GPU keeps nobody else waiting.
    """
    shares_one_gpu = len(lease.parts) == 1 and not lease.size.whole
    if shares_one_gpu and not driver.finds_mps() and os.environ.keys().isdisjoint(_FEWER_QUEUES):
        os.environ.update(_FEWER_QUEUES)


def _prepare(call: Call, channel: Channel, file: SharedFile) -> Callable[[], Any]:
    """Makes this process like the script's, and returns the function with its arguments."""
    from . import pickling
    from .sending.children import send_definitions_to_children

    fds = channel.receive_descriptors() if call.pipes else []
    pipes = dict(zip(call.pipes, fds, strict=True))
    output.connect(pipes)
    setup = pickle.loads(call.setup) if call.setup else None
    if setup:
        send_definitions_to_children()
        setup.apply_before_imports()
    function, args, kwargs = pickling.unpack(file.take())
    if setup:
        setup.apply_after_imports(pipes.get(output.LOG))
    if call.compilation_cache:
        compilation_cache.use(call.compilation_cache)
    if call.with_channel:
        args.insert(0, channel)
    return functools.partial(function, *args, **kwargs)


def _run(call: Call, channel: Channel, file: SharedFile, lease: OwnLease | None) -> None:
    from .sending.picklers import ResultPickler

    if call.token:
        os.environ[JOB_VARIABLE] = call.token
    os.environ.pop(JOB_ID_VARIABLE, None)  # It may be that of the script.
    if call.job_id:
        os.environ[JOB_ID_VARIABLE] = str(call.job_id)
    pid, began, timer = os.getpid(), time.monotonic(), ImportTimer()
    failure = None
    try:
        task = _prepare(call, channel, file)
        content = ResultPickler.dumps(task(), "the task's result")
    except BaseException as error:
        if os.getpid() != pid:  # A child that the task forked, on its way out.
            raise
        content, failure = _pickle_error(error), error
    if os.getpid() != pid:
        return
    result = Result(failure is not None, Ending(0 if failure is None else 1))
    result.seconds, result.imports = time.monotonic() - began, timer.seconds
    for stream in (sys.stdout, sys.__stdout__):
        with suppress(BaseException):  # The task may have closed it, or put anything there.
            stream.flush()  # type: ignore[union-attr]
    file.put([content])
    with suppress(Exception):  # Nothing may cost the task its result.
        result.ending = endings.ending_of(failure, None)
        if lease:
            _add_what_the_lease_shows(result, failure, lease, Reports(call.token))
    channel.send(result)


def _add_what_the_lease_shows(
    result: Result, failure: BaseException | None, lease: OwnLease, reports: Reports
) -> None:
    """Also saves the sample for ``"auto"``, so that the waiters which its end wakes can read it."""
    lease.add_reported_peaks(reports)
    lease.measure_now()
    result.figures = lease.figures()
    ending = lease.ending_of(failure)
    # A task that only runs a command ends with an error that merely passes the command's on.
    is_relayed = isinstance(failure, subprocess.CalledProcessError)
    if is_relayed and reports.ran_out_of_memory(1, Output(), lease.ran_out_of_memory):
        ending = ending._replace(out_of_memory=True)
    if ending.out_of_memory:
        ending = ending._replace(budget_to_exceed=lease.budget_to_exceed)
    result.ending = ending
    if sample := lease.memory_sample(ending, reports):
        memory_samples.save_now(sample)


def _pickle_error(error: BaseException) -> bytes:
    """Returns a pickled pair: the pickled exception, and its traceback as text."""
    from .sending.picklers import dumps_exception

    text = "".join(traceback.format_exception(error))
    if not isinstance(error, Exception):  # SystemExit must not end the caller.
        error = GpuSessionError(f"The task raised {error!r}.")
    try:
        return pickle.dumps((dumps_exception(error), text))
    except BaseException:
        return pickle.dumps((b"", text))
