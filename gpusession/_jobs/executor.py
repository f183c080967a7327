"""``Executor``: each task in a fresh process under its own lease, as many at once as fit."""

from __future__ import annotations

import atexit
import concurrent.futures
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import connection
from types import TracebackType
from typing import Any, Literal, ParamSpec, TypeVar

import cloudpickle
from typing_extensions import override

from .._caps.frameworks import ADAPTERS
from .._claim.notice import Notice
from .._claim.process import PROCESS
from .._claim.selecting import check_installed
from .._core.request import parse_count, parse_request
from .._os.threads import Background
from ..errors import GpuSessionError, IncompatibleError
from .messages import Call, Ended, Ready, Refused, Returned, Waiting
from .worker import Worker

P = ParamSpec("P")
T = TypeVar("T")

#: Workers in line at one time. With only one, each would start only after the last one's grant.
_MOST_WAITING = 4
#: Seconds that a worker may take to exit after it has answered.
_TO_EXIT = 30

#: The executors that have work to do, each with the PID of the process that it belongs to.
_busy: dict[Executor, int] = {}


@dataclass
class _Task:
    future: Future[Any]
    call: tuple[Callable[..., Any], Any, Any]
    #: Once it has answered, when its process must be gone.
    answered: float | None = None


class Executor(concurrent.futures.Executor):
    """Runs each task in a fresh process under its own lease, as many at once as fit.

    A task reaches its session through `gpusession.current`. It can be cancelled until its lease is
    granted. The other arguments mean what they do in `acquire`.

    Args:
        max_workers: The most tasks at one time. With None, only the GPUs limit it.
        progress: Show a progress bar on stderr.
    """

    def __init__(
        self,
        mem: float | int | str | None = None,
        count: int = 1,
        max_workers: int | None = None,
        *,
        growth: bool = True,
        devices: Iterable[int | str] | int | str | None = None,
        backend: str | Mapping[str, float] | None = None,
        label: str | None = None,
        policy: Literal["spread", "pack"] = "spread",
        mps: bool = False,
        progress: bool = False,
    ) -> None:
        if os.name == "nt":  # Its workers are tied to their parent by pipes and process groups.
            raise IncompatibleError(
                "Executor does not work on Windows.",
                fix="Start a process for each task, and call acquire() in it.",
            )
        self._request = parse_request(
            mem,
            frameworks=ADAPTERS,
            count=count,
            growth=growth,
            devices=devices,
            backend=backend,
            label=label,
            policy=policy,
            mps=mps,
        )
        check_installed(self._request)
        self._most = sys.maxsize if max_workers is None else parse_count("max_workers", max_workers)
        self._show_progress = progress
        self._lock = threading.RLock()
        self._pending: deque[_Task] = deque()
        self._closed = self._aborted = False
        self._submitted = 0
        self._idle = threading.Event()
        self._idle.set()
        self._wakeup: tuple[int, int] | None = None
        self._thread = Background("gpusession-executor", self._step, self._wake)
        # Only the thread touches these.
        self._waiting: list[Worker] = []
        self._running: dict[Worker, _Task] = {}
        self._owner: str | None = None
        self._failed = 0
        self._notice = Notice()
        self._progress: Any = None

    @override
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        future.add_done_callback(lambda _: self._wake())
        with self._lock:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._pending.append(_Task(future, (fn, args, kwargs)))
            self._submitted += 1
            starting = self._wakeup is None
            if starting:
                self._wakeup = os.pipe()
                if sys.platform != "win32":
                    os.set_blocking(self._wakeup[1], False)
                self._idle.clear()
                _busy[self] = os.getpid()
        self._thread.start() if starting else self._wake()
        return future

    @override
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As in the standard library. Ctrl-C while it waits ends the running tasks."""
        with self._lock:
            self._closed = True
            pending = list(self._pending) if cancel_futures else []
        for task in pending:
            task.future.cancel()
        try:
            if wait and _busy.get(self) == os.getpid() and not self._thread.is_current():
                self._idle.wait()
        except KeyboardInterrupt:
            self._abort()
            raise

    @override
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._abort() if isinstance(error, KeyboardInterrupt) else self.shutdown()

    def _abort(self) -> None:
        self._aborted = True
        self._wake()
        self.shutdown(cancel_futures=True)

    def _wake(self) -> None:
        with self._lock, suppress(BlockingIOError):
            if self._wakeup:
                os.write(self._wakeup[1], b"!")

    def _step(self) -> None:
        self._staff()
        self._report()
        if self._retire():
            return
        assert self._wakeup is not None
        workers = {worker.channel.fileno(): worker for worker in [*self._waiting, *self._running]}
        for fd in connection.wait([self._wakeup[0], *workers], 1):
            assert isinstance(fd, int)
            self._hear(workers[fd]) if fd in workers else os.read(fd, 65536)
        for worker, task in list(self._running.items()):
            if self._aborted or (task.answered and time.monotonic() > task.answered):
                self._finish(worker)

    def _staff(self) -> None:
        """Keep as many workers in line as there are tasks for, up to a few."""
        lease = PROCESS.state.lease
        owner = lease.record.id if lease else None
        wanted = min(self._count_pending(), _MOST_WAITING, self._most - len(self._running))
        # Those in line do not know of a lease that the caller has taken since, and may wait for it.
        while len(self._waiting) > (wanted if owner == self._owner else 0):
            self._waiting.pop().end()
        self._owner = owner
        while len(self._waiting) < wanted:
            label = self._request.label or self._name_of_next()
            # The caller's own pin would confine them. But a task's tasks share its lease, since
            # tasks that fill the machine and then each wait for more would wait for ever.
            env = os.environ if PROCESS.is_worker else PROCESS.pin.environment.without_changes()
            try:
                worker = Worker(self._request._replace(owner=owner, label=label), env)
            except OSError as error:
                if not self._waiting and not self._running:
                    self._fail_pending(error)
                return
            self._waiting.append(worker)

    def _count_pending(self) -> int:
        """Up to `_MOST_WAITING`, dropping the cancelled on the way."""
        with self._lock:
            live: list[_Task] = []
            while self._pending and len(live) < _MOST_WAITING:
                task = self._pending.popleft()
                if task.future.cancelled():
                    task.future.set_running_or_notify_cancel()
                else:
                    live.append(task)
            self._pending.extendleft(reversed(live))
            return len(live)

    def _name_of_next(self) -> str:
        with self._lock:
            return str(getattr(self._pending[0].call[0], "__name__", "task"))

    def _next_task(self) -> _Task | None:
        with self._lock:
            while self._pending:
                task = self._pending.popleft()
                if task.future.set_running_or_notify_cancel():
                    return task
            return None

    def _hear(self, worker: Worker) -> None:
        message = worker.hear()
        if worker in self._running:
            if isinstance(message, Ended):
                self._finish(worker)
            else:  # The future is settled once the process is gone, and its lease with it.
                patience = _TO_EXIT if isinstance(message, Returned) else _TO_EXIT / 6
                self._running[worker].answered = time.monotonic() + patience
        elif isinstance(message, Waiting):
            if not self._running and worker is self._waiting[0]:
                self._notice.show(message.headline, message.details, message.brief)
        else:
            self._waiting.remove(worker)
            if isinstance(message, Ready):
                self._assign(worker)
                return
            worker.end()
            try:
                worker.outcome()
            except Exception as error:
                # A refusal would be the same for every task. A death costs one, so that it ends.
                self._fail_pending(error, sys.maxsize if isinstance(message, Refused) else 1)

    def _assign(self, worker: Worker) -> None:
        self._notice.close("the tasks have begun")
        self._notice = Notice()
        while task := self._next_task():
            try:
                call = Call(cloudpickle.dumps(task.call))
            except Exception as error:
                self._settle(task, error=error)
            else:
                self._running[worker] = task
                worker.channel.tell(call)
                return
        worker.end()

    def _finish(self, worker: Worker) -> None:
        task = self._running.pop(worker)
        worker.end()
        try:
            if self._aborted and not task.answered:
                raise GpuSessionError("The task was ended by Ctrl-C.")
            result = worker.outcome()
        except Exception as error:
            self._settle(task, error=error)
        else:
            task.future.set_result(result)

    def _fail_pending(self, error: Exception, most: int = sys.maxsize) -> None:
        while most and (task := self._next_task()):
            self._settle(task, error=error)
            most -= 1

    def _settle(self, task: _Task, *, error: Exception) -> None:
        self._failed += 1
        task.future.set_exception(error)

    def _report(self) -> None:
        if self._show_progress:
            from .progress import Progress

            self._progress = self._progress or Progress()
            with self._lock:
                total, left = self._submitted, len(self._pending) + len(self._running)
            self._progress.update(total - left, total, len(self._running), self._failed)

    def _retire(self) -> bool:
        """With nothing to do there is no thread and no descriptor."""
        with self._lock:
            if self._pending or self._waiting or self._running:
                return False
            self._thread.retire()
            for fd in self._wakeup or ():
                os.close(fd)
            if self._progress:
                self._progress.close()
            self._wakeup = self._progress = None
            _busy.pop(self, None)
            self._idle.set()
            return True


@atexit.register
def _finish_at_exit() -> None:
    """Like the standard executors, wait for what was submitted; but not after Ctrl-C."""
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for executor in [executor for executor, pid in list(_busy.items()) if pid == os.getpid()]:
        executor._abort() if interrupted else executor.shutdown()  # noqa: SLF001
