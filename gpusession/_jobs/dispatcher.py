"""The thread behind an `Executor`: it starts workers, hears them out, and ends the futures."""

import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import connection
from typing import Any, NoReturn

from .._caps import console
from .._claim.notice import Notice
from .._claim.process import PROCESS
from .._core.durations import show_duration
from .._core.model import Lease
from .._core.request import Request
from .._core.sizes import show
from .._core.text import inert
from .._gpu.machine import Machine
from .._os.threads import Background
from ..errors import AcquireTimeoutError, GpuSessionError, TaskTimeoutError
from .family import GRACE, Family
from .fork_server import ForkServer
from .giving_way import GivingWay
from .import_costs import PreloadAdvice
from .messages import Answer, Ended, GaveBack, Ready, Refused, Returned, Waiting
from .task import SETTLING_THREAD, Task
from .task_log import TaskLog
from .worker import Worker

#: Workers in line at one time. With only one, each would start only after the last one's grant.
_MOST_WAITING = 4
#: Seconds that a worker may take to exit after it has answered.
_TO_EXIT = 30
_INTERRUPTED = "The task was ended by Ctrl-C."


class Dispatcher:
    """Other threads may use its public methods and attributes. With no work it has no thread."""

    def __init__(
        self,
        request: Request,
        most: int,
        max_time: float,
        *,
        progress: bool,
        preload: Sequence[str],
    ) -> None:
        self._request, self._most, self._show_progress = request, most, progress
        self._max_time, self._preload = max_time, preload
        self._is_closed = False
        self._lock = threading.RLock()
        self._pending: deque[Task] = deque()
        self._submitted = self._failed = 0
        self._wakeup: tuple[int, int] | None = None
        self._thread = Background("gpusession-executor", self._step, self.wake)
        self.idle = threading.Event()
        self.idle.set()
        self.aborted = False
        # Only the thread changes these.
        self._waiting: list[Task] = []
        self._running: list[Task] = []
        self._settling: list[threading.Thread] = []
        self._owner: str | None = None
        self._log = TaskLog()
        self._machine: Machine | None = None
        self._notice = Notice()
        self._progress: Any = None
        self._server: ForkServer | None = None
        self._advice = PreloadAdvice()

    def add(self, task: Task) -> None:
        with self._lock:
            self._pending.append(task)
            self._submitted += 1
            if self._wakeup is None:
                self._wakeup = os.pipe()
                if sys.platform != "win32":
                    os.set_blocking(self._wakeup[1], False)
                self.idle.clear()
        self._thread.start()
        self.wake()

    def cancel_all(self) -> None:
        with self._lock:
            tasks = [*self._waiting, *self._pending]
        for task in tasks:
            task.future.cancel()

    def close(self) -> None:
        """No more tasks will come, so the fork server can end with the last one."""
        with self._lock:
            self._is_closed = True
            if self._server and self._wakeup is None:
                self._server.close()

    def is_own_thread(self) -> bool:
        return self._thread.is_current() or threading.current_thread() in self._settling

    def wake(self) -> None:
        with self._lock, suppress(BlockingIOError):
            if self._wakeup:
                os.write(self._wakeup[1], b"!")

    def _step(self) -> None:
        try:
            self._staff()
            self._log.keep_up(len(self._pending) + len(self._waiting))
            self._report()
            if not self._retire():
                self._listen()
        except BaseException as error:  # Nothing else would ever end the futures or the leases.
            self._show_progress = False
            problem = GpuSessionError(f"The executor has failed: {error!r}.")
            problem.__cause__ = error
            for task in list(self._running):
                self._finish(task, problem)
            self._fail_unstarted(problem, lambda task: True)

    def _listen(self) -> None:
        assert self._wakeup is not None
        tasks = {t.worker.channel.fileno(): t for t in self._waiting + self._running if t.worker}
        left = [max(0.01, task.seconds_left) for task in self._running]
        left += [task.parking.pause for task in self._running if task.parking]
        loading = (
            [self._server.channel.fileno()] if self._server and self._server.is_loading else []
        )
        for fd in connection.wait([self._wakeup[0], *loading, *tasks], max(0, min([1.0, *left]))):
            assert isinstance(fd, int)
            if self._server and fd in loading:
                self._server.finish_loading()
            elif fd not in tasks:
                os.read(fd, 65536)
            elif worker := tasks[fd].worker:
                self._hear(tasks[fd], worker)
        for task in list(self._running):
            if task.parking and not task.exit_by:
                task.parking.tick()
            if task.parking and task.parking.is_parked and task.exit_by:  # It had just answered.
                task.exit_by = time.monotonic()
            if time.monotonic() >= (task.exit_by or math.inf) or (self.aborted and task.exit_by):
                self._finish(task)
            elif self.aborted:
                self._finish(task, GpuSessionError(_INTERRUPTED), "cancelled")
            elif task.seconds_left <= 0 and task.worker:
                task.stop_at, task.exit_by = math.inf, time.monotonic() + GRACE
                token = self._log.token(task)
                task.stopping = Family(task.worker.child.pid, token=token.name if token else None)
                task.stopping.terminate()

    def _staff(self) -> None:
        """Keep a worker in line for each of the next few tasks."""
        lease = PROCESS.state.lease
        owner = lease.record.id if lease else None
        # Those in line do not know of a lease that the caller has taken since, and may wait for it.
        for waiting in reversed(self._waiting[:]):
            if owner != self._owner or waiting.future.cancelled():
                self._take_out_of_line(waiting)
        self._owner = owner
        if self.aborted:  # One that waits for another attempt cannot be cancelled any more.
            self._fail_unstarted(GpuSessionError(_INTERRUPTED), lambda task: task.attempts > 0)
        while task := self._next_task():
            try:
                task.worker = Worker(task.surroundings, self._server)
            except OSError as error:
                self._take_out_of_line(task)
                # If we are out of processes or descriptors, the end of another worker may help.
                if (self._waiting or self._running) and error.filename is None:
                    break
                self._fail_unstarted(error, lambda other, task=task: other is task)  # type: ignore[misc]
        # They start side by side, but claim in turn, so that tasks begin in the order of `submit`.
        first = next((task for task in self._waiting if not task.in_line), None)
        if first and first.worker and not first.begun:
            first.begun = True
            label, left = self._request.label or first.name, first.deadline - time.monotonic()
            request = self._request._replace(owner=owner, label=label, timeout=max(0, left))
            first.worker.begin(
                request._replace(identity=first.identity, too_little=first.too_little)
            )

    def _next_task(self) -> Task | None:
        """It goes into the line, if there is room. The cancelled are dropped on the way."""
        with self._lock:
            while self._pending and self._pending[0].future.done():
                _start(self._pending.popleft())
            room = min(_MOST_WAITING, self._most - len(self._running)) - len(self._waiting)
            if room <= 0 or not self._pending:
                return None
            if self._preload and self._server is None:
                self._server = ForkServer(self._preload, self._pending[0].surroundings)
            if self._server and self._server.is_loading:
                return None
            self._waiting.append(self._pending.popleft())
            return self._waiting[-1]

    def _take_out_of_line(self, task: Task) -> None:
        worker, task.worker, task.begun, task.in_line = task.worker, None, False, False
        with self._lock:
            self._waiting.remove(task)
            self._pending.appendleft(task)
        if worker:
            worker.end()

    def _hear(self, task: Task, worker: Worker) -> None:
        message = worker.hear()
        if task in self._running:
            if isinstance(message, Ended):
                self._finish(task)
            elif isinstance(message, GaveBack):
                parking, task.parking, task.stop_at = task.parking, None, math.inf
                if parking:
                    parking.close()
            elif isinstance(message, Ready):
                self._watch_lease(task, worker, message)
            elif isinstance(message, Answer):
                task.summary, task.stop_at = message.summary, math.inf
                if not self._preload:
                    self._advice.count(message.seconds, message.imports)
                # The future is settled once the process is gone, and its lease with it.
                patience = _TO_EXIT if isinstance(message, Returned) else _TO_EXIT / 6
                task.exit_by = min(task.exit_by or math.inf, time.monotonic() + patience)
        elif isinstance(message, Waiting):
            task.in_line = True
            if not self._running and task is self._waiting[0]:
                self._notice.show(message.headline, message.details, message.brief)
        elif isinstance(message, Ready):
            self._begin_running(task, worker, message)
        else:
            self._take_out_of_line(task)
            try:
                worker.outcome()
            except Exception as error:
                self._fail_like(task, error, refused=isinstance(message, Refused))

    def _begin_running(self, task: Task, worker: Worker, ready: Ready) -> None:
        self._notice.close("the tasks have begun")
        self._notice = Notice()
        with self._lock:
            self._waiting.remove(task)
        if _start(task):
            self._running.append(task)
            token = self._log.token(task)
            worker.call(task.call, token=token.path if token else None)
            task.call = task.call if self._request.auto else []
            task.attempts += 1
            self._watch_lease(task, worker, ready)
        else:
            worker.end()

    def _watch_lease(self, task: Task, worker: Worker, ready: Ready) -> None:
        """The time limit, the history and parking all begin with the grant."""
        task.stop_at = time.monotonic() + self._max_time
        if self._log.started(task, ready, worker.child.pid):
            self._finish(task, GpuSessionError("The task was cancelled."))
        elif ready.lease and (machine := self._find_machine(ready.lease)):
            record, pid, name = self._log.record(task), worker.child.pid, inert(task.name)
            task.parking = GivingWay(machine, ready.lease, None, self._request, record, pid, name)

    def _find_machine(self, lease: Lease) -> Machine | None:
        """None if the task's environment has put it on other GPUs than ours, as by simulation."""
        with suppress(Exception):
            if self._machine is None or not lease.parts.keys() <= set(self._machine.uuids):
                self._machine = Machine()
            return self._machine if lease.parts.keys() <= set(self._machine.uuids) else None
        return None

    def _fail_like(self, task: Task, error: Exception, *, refused: bool) -> None:
        """A refusal would be the same for every such task. A death costs only one."""
        late = time.monotonic() if isinstance(error, AcquireTimeoutError) else math.inf

        def is_alike(other: Task) -> bool:
            return refused and other.surroundings is task.surroundings and other.deadline <= late

        self._fail_unstarted(error, lambda other: other is task or is_alike(other))

    def _fail_unstarted(self, error: Exception, which: Callable[[Task], bool]) -> None:
        for task in reversed([task for task in self._waiting if which(task)]):
            self._take_out_of_line(task)
        with self._lock:
            failing = dict.fromkeys(filter(which, self._pending))
            self._pending = deque(task for task in self._pending if task not in failing)
        for task in filter(_start, failing):
            self._log.ended(task, None)
            self._settle(task, lambda: _raise(error))

    def _finish(self, task: Task, error: Exception | None = None, state: str | None = None) -> None:
        self._running.remove(task)
        assert task.worker is not None
        parking, task.parking = task.parking, None
        note = parking.close()[1] if parking else None
        raised = task.worker.raised
        if note and not (error or raised or task.worker.has_returned):
            error = GpuSessionError(f"The task did not finish. {note}")
        if raised and raised.deserves_more and not (error or task.stopping or self.aborted):
            self._queue_again(task, task.worker)
            return
        try:
            task.worker.end()
            if task.stopping:
                task.stopping.kill()
                limit = show_duration(self._max_time)
                state, error = (
                    "timeout",
                    TaskTimeoutError(f"The task was ended at its limit of {limit}."),
                )
            self._log.ended(task, state, note)
        finally:
            self._settle(task, (lambda: _raise(error)) if error else task.worker.outcome)

    def _queue_again(self, task: Task, worker: Worker) -> None:
        task.too_little, task.deadline = task.summary["memory"], math.inf
        task.worker, task.exit_by, task.begun, task.in_line = None, None, False, False
        with self._lock:
            self._pending.appendleft(task)
        worker.end()
        note = f"ran out of memory with {show(task.too_little)}, so it is queued again"
        console.say(f"{inert(task.name)} {note}. It will start from the beginning, with more.")
        self._log.queued_again(task, f"It {note}.")
        task.summary = {}

    def _settle(self, task: Task, outcome: Callable[[], Any]) -> None:
        """A result's unpickling or a callback may block, even on another task. So it gets a thread
        of its own, which is waited for only briefly.
        """

        def settle() -> None:
            task.settle(outcome)
            self._failed += task.future.cancelled() or task.future.exception() is not None
            self._settling.remove(thread)
            self.wake()

        self._settling.append(
            thread := threading.Thread(target=settle, name=SETTLING_THREAD, daemon=True)
        )
        try:
            thread.start()
        except RuntimeError:  # The interpreter is shutting down.
            settle()
        else:
            thread.join(1)

    def _report(self) -> None:
        if self._show_progress:
            from .progress import Progress

            self._progress = self._progress or Progress()
            with self._lock:
                total, left = self._submitted, len(self._pending) + len(self._waiting)
            running = len(self._running)
            self._progress.update(total - left - running, total, running, self._failed)

    def _retire(self) -> bool:
        with self._lock:
            if (
                self._pending
                or self._waiting
                or self._running
                or (self._settling and not self.aborted)
            ):
                return False
            self._thread.retire()
            if self._server and self._is_closed:
                self._server.close()
            for fd in self._wakeup or ():
                os.close(fd)
            progress, self._wakeup, self._progress = self._progress, None, None
            with suppress(Exception):
                progress and progress.close()
            self.idle.set()
            return True


def _start(task: Task) -> bool:
    """False if it has been cancelled, or its future has been ended by the user."""
    if task.future.done() and not task.future.cancelled():
        return False
    return task.attempts > 0 or task.future.set_running_or_notify_cancel()


def _raise(error: Exception) -> NoReturn:
    raise error.with_traceback(None)  # Or one error for many tasks would grow a line for each.
