"""``Executor``: each task in a fresh process under its own lease, as many at once as fit."""

from __future__ import annotations

import atexit
import concurrent.futures
import importlib.util
import math
import os
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Literal, ParamSpec, TypeVar

from typing_extensions import override

from .._caps.frameworks import ADAPTERS
from .._claim.process import PROCESS
from .._claim.selecting import check_installed
from .._core.durations import parse_duration
from .._core.request import parse_count, parse_max_time, parse_request
from .._launch.attempt import Limits
from ..errors import IncompatibleError, InvalidRequestError
from . import output
from .dispatcher import Dispatcher
from .futures import TaskFuture
from .messages import ProcessSettings
from .naming import Alias, identity_of_call, name_of, short_arguments
from .pickling import Packer
from .sending.picklers import TaskPickler
from .setup import snapshot
from .setup.log_records import RecordReceiver
from .task import Task

P = ParamSpec("P")
T = TypeVar("T")

#: Each with the PID of its own process. One that is at work is kept alive by its thread.
_dispatchers: weakref.WeakKeyDictionary[Dispatcher, int] = weakref.WeakKeyDictionary()


class Executor(concurrent.futures.Executor):
    """Runs each task in a fresh process under its own lease, as many at once as fit.

    A task runs with its arguments, the environment, the current folder, logging, warning filters
    and the frameworks' settings as they were at `submit`. It reaches its session through
    `gpusession.current`, and can be cancelled until its lease is granted. With ``mem="auto"``, a
    task that runs out of memory is run again with more. The other arguments mean what they do in
    `acquire`.

    Args:
        max_workers: The most tasks at one time. With None, only the GPUs limit it.
        timeout: How long after its `submit` a task may still wait for room.
        priority: With ``"low"``, its tasks wait behind every normal request.
        max_time: How long a task may run. After that it is ended, with `TaskTimeoutError`.
        progress: Show a progress bar on stderr.
        preload: Modules, such as ``["torch"]``, that are imported once and not in every task.
            They see the environment and the folder of the first `submit`.
        initializer: It is called with *initargs* in each task's process, under the lease, before
            the task. If it raises, that task fails.
    """

    def __init__(
        self,
        mem: float | int | str | None = None,
        count: int = 1,
        max_workers: int | None = None,
        *,
        growth: bool = True,
        timeout: float | str | None = None,
        devices: Iterable[int | str] | int | str | None = None,
        backend: str | Mapping[str, float] | None = None,
        label: str | None = None,
        policy: Literal["spread", "pack"] = "spread",
        mps: bool = False,
        model: str | Iterable[str] | None = None,
        priority: Literal["normal", "low"] = "normal",
        max_time: float | str | None = None,
        progress: bool = False,
        preload: Iterable[str] | str | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
    ) -> None:
        if os.name == "nt":  # Its workers are tied to their parent by pipes and process groups.
            raise IncompatibleError(
                "Executor does not work on Windows.",
                fix="Start a process for each task, and call acquire() in it.",
            )
        request = parse_request(
            mem,
            frameworks=ADAPTERS,
            count=count,
            growth=growth,
            timeout=timeout,
            devices=devices,
            backend=backend,
            label=label,
            policy=policy,
            mps=mps,
            priority=priority,
            model=model,
        )
        check_installed(request)
        self._initializer, self._initargs = _parse_initializer(initializer, initargs)
        self._timeout = math.inf if request.timeout is None else request.timeout
        self._dispatcher = Dispatcher(
            request,
            _parse_max_workers(max_workers),
            Limits(parse_max_time(max_time)),
            progress=progress,
            preload=_parse_preload(preload),
        )
        weakref.finalize(self, self._dispatcher.close).atexit = False
        _dispatchers[self._dispatcher] = os.getpid()
        self._request, self._packer = request, Packer(TaskPickler)
        self._settings: ProcessSettings | None = None
        self._setup = b""
        self._callbacks = threading.RLock()

    @override
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if self._dispatcher.is_closed:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if _dispatchers[self._dispatcher] != os.getpid():
            raise RuntimeError("an Executor cannot be used in a forked child; make one there")
        future: Future[T] = TaskFuture(self._callbacks)
        function: Callable[..., Any] = fn
        if self._initializer:
            function = snapshot.Initialized(self._initializer, self._initargs, fn)
        try:
            call = self._packer.pack(function, args, kwargs)
            setup, destinations = self._take_setup()
        except Exception as error:
            future.set_exception(error)
            return future
        # The caller's own pin would confine the task. But a task's tasks share its lease, since
        # tasks that fill the machine and then each wait for more would wait for ever.
        own = PROCESS.pin.environment
        now = ProcessSettings.now(os.environ if PROCESS.is_worker else own.without_changes())
        if self._settings == now:
            now = self._settings  # A thousand tasks need only one copy.
        self._settings = now
        Future.add_done_callback(future, self._notice_cancel)
        deadline = time.monotonic() + self._timeout
        known = (fn.function, fn.arguments) if isinstance(fn, Alias) else (fn, (args, kwargs))
        identity = identity_of_call(self._request, now.folder, *known)
        name = name_of(known[0])
        label = self._request.label or name
        shown = fn.title if isinstance(fn, Alias) else short_arguments(fn, args, kwargs)
        self._dispatcher.add(
            Task(
                future,
                name,
                label,
                identity,
                call,
                now,
                setup,
                destinations,
                deadline,
                shown or None,
            )
        )
        return future

    def _take_setup(self) -> tuple[bytes, dict[str, output.Destination]]:
        setup, staying_handlers = snapshot.take()
        if (pickled := pickle.dumps(setup)) == (latest := self._setup):
            pickled = latest  # A thousand tasks need only one copy.
        self._setup = pickled
        destinations = output.replaced_streams()
        if staying_handlers:
            destinations[output.LOG] = RecordReceiver(staying_handlers)
        return pickled, destinations

    def _notice_cancel(self, future: Future[Any]) -> None:
        if future.cancelled():
            self._dispatcher.wake()

    @override
    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | str | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[T]:
        """As in the standard library, but *timeout* can also be text such as ``"2h"``."""
        seconds = parse_duration("timeout", timeout) if isinstance(timeout, str) else timeout
        seconds = None if seconds == math.inf else seconds
        return super().map(fn, *iterables, timeout=seconds, chunksize=chunksize, **options)

    @override
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As in the standard library. Ctrl-C while it waits ends the running tasks."""
        self._dispatcher.close()
        if cancel_futures:
            self._dispatcher.cancel_all()
        if wait:
            _wait_for(self._dispatcher)

    @override
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._dispatcher.close()
        _wait_for(self._dispatcher, abort=isinstance(error, KeyboardInterrupt))


def _parse_max_workers(value: object) -> int:
    if value is None:
        return sys.maxsize
    if isinstance(value, int) and value < 1:  # In the words of the standard executors.
        raise InvalidRequestError(f"max_workers must be greater than 0, but it is {value}.")
    return parse_count("max_workers", value)


def _parse_initializer(
    initializer: Callable[..., object] | None, initargs: Iterable[Any]
) -> tuple[Callable[..., object] | None, tuple[Any, ...]]:
    if initializer is not None and not callable(initializer):
        raise InvalidRequestError(
            f"initializer is {initializer!r}, which cannot be called.",
            fix="Give the function itself, and its arguments as initargs.",
        )
    if isinstance(initargs, (str, bytes)) or not isinstance(initargs, Iterable):
        raise InvalidRequestError(
            f"initargs is {initargs!r}, which is not a tuple of arguments.",
            fix="For one argument, write initargs=(value,).",
        )
    return initializer, tuple(initargs)


def _parse_preload(value: object) -> list[str]:
    if value is None:
        return []
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for name in names:
        if not isinstance(name, str) or not all(map(str.isidentifier, name.split("."))):
            raise InvalidRequestError(
                f"preload has {name!r}, which is not the name of a module.",
                fix='Give a list of names, as in preload=["torch"].',
            )
        package = name.partition(".")[0]
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            raise InvalidRequestError(f"preload names {name!r}, which is not installed.")
    return list(map(str, names))


def _wait_for(dispatcher: Dispatcher, *, abort: bool = False) -> None:
    if _dispatchers[dispatcher] != os.getpid() or dispatcher.is_own_thread():
        return
    if abort:
        dispatcher.abort()
    try:
        dispatcher.idle.wait()
    except KeyboardInterrupt:
        if not abort:
            _wait_for(dispatcher, abort=True)
        raise


@atexit.register
def _finish_at_exit() -> None:
    """Waits for what was submitted, as the standard executors do, but not after Ctrl-C."""
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for dispatcher in list(_dispatchers):
        _wait_for(dispatcher, abort=interrupted)
        if _dispatchers[dispatcher] == os.getpid():
            dispatcher.close()
