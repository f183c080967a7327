"""The thread behind an `Executor`. It moves each task from pending to waiting to running.

A *pending* task has no process yet. A *waiting* one has a worker, which stands in the machine's
line. A *running* one has its lease, and is a `TaskAttempt`.
"""

import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import connection
from typing import TYPE_CHECKING

from .._claim.notice import Notice
from .._claim.process import PROCESS
from .._core.lifecycle import FAILURE, Ending, Retry, Stop
from .._core.request import Request
from .._launch.attempt import Limits
from .._os.threads import Background
from .._store.recorder import tolerated, write_together
from .._store.unstarted_tasks import UnstartedTasks
from ..errors import AcquireTimeoutError, GpuSessionError
from .futures import Settler, raiser
from .import_costs import PreloadAdvice
from .messages import GaveBack, Ready, Refused, Result, Waiting
from .preload.fork_server import ForkServer
from .task import Task
from .task_attempt import CANCELLED, INTERRUPTED, TaskAttempt
from .worker import Worker
from .worker_lease import MachineView

if TYPE_CHECKING:
    from .progress import Progress

#: Workers in line at one time. With only one, each would start only after the last one's grant.
_MOST_WAITING = 4


class Dispatcher:
    """Other threads may use its public methods and attributes. With no work it has no thread."""

    def __init__(
        self,
        request: Request,
        max_workers: int,
        limits: Limits,
        *,
        progress: bool,
        preload: Sequence[str],
    ) -> None:
        self._request, self._max_workers, self._limits = request, max_workers, limits
        self._shows_progress, self._preload = progress, preload
        self.is_closed = self._is_aborted = False
        self._lock = threading.RLock()
        self._pending: deque[Task] = deque()
        self._submitted = 0
        self._wakeup: tuple[int, int] | None = None
        self._thread = Background("gpusession-executor", self._step, self.wake)
        self.idle = threading.Event()
        self.idle.set()
        # Only the thread changes these.
        self._waiting: list[Task] = []
        self._running: list[TaskAttempt] = []
        self._settler = Settler(self.wake)
        self._owner: str | None = None
        self._was_accepted = False
        self._cancels_checked_at = 0.0
        self._unstarted = UnstartedTasks()
        self._view = MachineView()
        self._notice = Notice()
        self._progress: Progress | None = None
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
        """Cancels the tasks that have not begun."""
        with self._lock:
            tasks = [*self._waiting, *self._pending]
        for task in tasks:
            task.future.cancel()

    def abort(self) -> None:
        """Ends every task, as after Ctrl-C."""
        self._is_aborted = True
        self.wake()
        self.cancel_all()

    def close(self) -> None:
        """Notes that no more tasks will come, so that the fork server can end with the last one."""
        with self._lock:
            self.is_closed = True
            if self._server and self._wakeup is None:
                self._server.close()

    def is_own_thread(self) -> bool:
        return self._thread.is_current() or self._settler.is_own_thread()

    def wake(self) -> None:
        with self._lock, suppress(BlockingIOError):
            if self._wakeup:
                os.write(self._wakeup[1], b"!")

    def _step(self) -> None:
        try:
            self._drop_unwanted()
            self._fill_the_line()
            self._report()
            if not self._retire():
                self._receive()
                self._poll_attempts()
        except BaseException as error:  # Nothing else would ever end the futures or the leases.
            self._fail_all(error)

    # Tasks that have no lease yet.

    def _drop_unwanted(self) -> None:
        owner = PROCESS.lease_id
        for task in reversed(self._waiting[:]):
            if task.future.cancelled() and task.is_in_line:
                task.recorder.conclude(Ending(stop=Stop.CANCEL))
            # Those in line do not know of a lease that the caller has taken since, and may wait
            # for it.
            if task.future.cancelled() or owner != self._owner:
                self._take_out_of_line(task)
        self._owner = owner
        # The future of a task that waits for another attempt cannot be cancelled any more.
        if self._is_aborted:
            error, ending = GpuSessionError(INTERRUPTED), Ending(stop=Stop.CTRL_C)
            self._fail_unstarted(error, ending, lambda task: task.has_begun)
        elif time.monotonic() > self._cancels_checked_at + 1:
            self._cancels_checked_at = time.monotonic()
            with self._lock:
                begun = [task for task in (*self._waiting, *self._pending) if task.has_begun]
            if cancelled := {task for task in begun if task.recorder.cancel_requested_at()}:
                error, ending = GpuSessionError(CANCELLED), Ending(stop=Stop.CANCEL)
                self._fail_unstarted(error, ending, cancelled.__contains__)

    def _fill_the_line(self) -> None:
        """Keeps a worker in line for each of the next few tasks."""
        while task := self._next_task():
            try:
                task.worker = Worker(task.settings, self._server)
            except OSError as error:
                self._take_out_of_line(task)
                # If we are out of processes or descriptors, the end of another worker may help.
                if (self._waiting or self._running) and error.filename is None:
                    break
                self._fail_unstarted(error, _fault(error), {task}.__contains__)
        # They start side by side, but claim in turn, so that tasks begin in the order of `submit`.
        first = next((task for task in self._waiting if not task.is_in_line), None)
        if first and first.worker and not first.is_claiming:
            first.is_claiming = True
            request = self._request._replace(
                owner=self._owner,
                label=first.label,
                timeout=max(0, first.deadline - time.monotonic()),
                identity=first.identity,
                too_little=first.too_little,
                max_time=self._limits.max_time,
                was_accepted=self._was_accepted,
            )
            first.worker.begin(request)

    def _next_task(self) -> Task | None:
        """Moves the next task into the line, if there is room. Cancelled ones are dropped."""
        with self._lock:
            while self._pending and self._pending[0].future.done():
                self._pending.popleft().begin()  # This tells those who wait for it.
            room = min(_MOST_WAITING, self._max_workers - len(self._running)) - len(self._waiting)
            if room <= 0 or not self._pending:
                return None
            if self._preload and self._server is None:
                self._server = ForkServer(self._preload, self._pending[0].settings)
            if self._server and self._server.is_loading:
                return None
            self._waiting.append(self._pending.popleft())
            return self._waiting[-1]

    def _take_out_of_line(self, task: Task) -> None:
        with self._lock:
            self._waiting.remove(task)
            self._pending.appendleft(task)
        if worker := task.take_worker():
            worker.end()

    def _hear_from_waiting(self, task: Task, worker: Worker) -> None:
        message = worker.receive()
        if isinstance(message, Waiting):
            task.is_in_line = True
            if not self._running and task is self._waiting[0]:
                self._notice.show(message.headline, message.details, message.brief)
        elif isinstance(message, Ready):
            self._start_attempt(task, worker, message)
        else:
            self._take_out_of_line(task)
            try:
                worker.outcome()
            except Exception as error:
                if isinstance(message, Refused):
                    self._refuse(task, error)
                else:
                    self._fail_unstarted(error, _fault(error), {task}.__contains__)

    def _refuse(self, task: Task, error: Exception) -> None:
        """Fails the task, and with it all those that would get the same answer."""
        ending, latest_deadline = None, math.inf
        if isinstance(error, AcquireTimeoutError):
            ending = Ending(stop=Stop.WAIT_TIMEOUT, note=error.problem)
            latest_deadline = time.monotonic()

        def is_alike(other: Task) -> bool:
            return other.settings is task.settings and other.deadline <= latest_deadline

        self._fail_unstarted(error, ending, lambda other: other is task or is_alike(other))

    def _fail_unstarted(
        self, error: Exception, ending: Ending | None, which: Callable[[Task], bool]
    ) -> None:
        """*ending* is None for a request that is refused outright, and so never was a job."""
        for task in reversed([task for task in self._waiting if which(task)]):
            self._take_out_of_line(task)
        with self._lock:
            chosen = dict.fromkeys(filter(which, self._pending))
            self._pending = deque(task for task in self._pending if task not in chosen)
        recorded = {task for task in chosen if ending or task.has_begun}
        failing = [task for task in chosen if task.begin()]
        recorders = [task.recorder for task in failing if task in recorded]
        for recorder in recorders:
            recorder.conclude_later(ending or _fault(error))
        write_together(recorders)
        self._settler.settle([task.future for task in failing], raiser(error))

    # Tasks that have their leases.

    def _start_attempt(self, task: Task, worker: Worker, ready: Ready) -> None:
        self._was_accepted = True
        self._notice.close("the tasks have begun")
        self._notice = Notice()
        with self._lock:
            self._waiting.remove(task)
        task.take_worker()
        if not task.begin():
            worker.end()
            return
        run = TaskAttempt(task, worker, ready, self._request, self._limits, self._view)
        self._running.append(run)
        if not run.start():
            run.attempt.stop(Stop.CANCEL)
            self._conclude(run)

    def _hear_from_running(self, run: TaskAttempt) -> None:
        message = run.worker.receive()
        if isinstance(message, Result):
            run.take_result(message)
            if not self._preload:
                self._advice.count(message.seconds, message.imports)
        elif isinstance(message, GaveBack):
            self._running.remove(run)
            self._queue_again(run.task)
            run.withdraw()
        else:
            self._conclude(run)

    def _poll_attempts(self) -> None:
        for run in list(self._running):
            if run.worker.channel.poll(0):  # Its result may have come in time, and be unread.
                continue
            run.attempt.poll()
            if self._is_aborted and not run.worker.result:
                run.attempt.stop(Stop.CTRL_C)
            if self._is_aborted or run.attempt.is_overdue:
                self._conclude(run)

    def _conclude(self, run: TaskAttempt) -> None:
        outcome = run.conclude()
        self._running.remove(run)
        task = run.task
        if isinstance(outcome, Retry):
            task.too_little, task.deadline = outcome.too_little, math.inf
            self._queue_again(task)
        else:
            self._settler.settle([task.take_future()], outcome)

    def _queue_again(self, task: Task) -> None:
        with self._lock:
            self._pending.appendleft(task)

    # The thread itself.

    def _receive(self) -> None:
        """Waits until a message comes, the thread is woken, or an attempt is due to be polled."""
        assert self._wakeup is not None
        waiting = {t.worker.channel.fileno(): t for t in self._waiting if t.worker}
        running = {run.worker.channel.fileno(): run for run in self._running}
        fds = [self._wakeup[0], *waiting, *running]
        if self._server and self._server.is_loading:
            fds.append(self._server.channel.fileno())
        timeout = min([1.0, *(run.attempt.timeout for run in self._running)])
        for fd in connection.wait(fds, timeout):
            assert isinstance(fd, int)
            if fd in running:
                self._hear_from_running(running[fd])
            elif fd in waiting:
                if worker := waiting[fd].worker:  # Another's refusal may have ended it just now.
                    self._hear_from_waiting(waiting[fd], worker)
            elif fd == self._wakeup[0]:
                os.read(fd, 65536)
            elif self._server:
                self._server.finish_loading()

    def _report(self) -> None:
        with self._lock:
            total, unstarted = self._submitted, len(self._pending) + len(self._waiting)
        with tolerated():
            self._unstarted.publish(unstarted)
        if self._shows_progress:
            from .progress import Progress

            self._progress = self._progress or Progress()
            running = len(self._running)
            self._progress.update(total - unstarted - running, total, running, self._settler.failed)

    def _fail_all(self, cause: BaseException) -> None:
        self._shows_progress = False
        error = GpuSessionError(f"The executor has failed: {cause!r}.")
        error.__cause__ = cause
        running, self._running = self._running, []
        for run in running:
            with suppress(Exception):
                run.attempt.stop(Stop.FAULT, error.problem)
                run.conclude()
            run.worker.end()
        self._settler.settle([run.task.future for run in running], raiser(error))
        self._fail_unstarted(error, None, lambda task: True)

    def _retire(self) -> bool:
        """Ends the thread if there is no work, and returns whether it has."""
        with self._lock:
            is_settling = self._settler.is_busy and not self._is_aborted
            if self._pending or self._waiting or self._running or is_settling:
                return False
            self._thread.retire()
            if self._server and self.is_closed:
                self._server.close()
            for fd in self._wakeup or ():
                os.close(fd)
            progress, self._wakeup, self._progress = self._progress, None, None
            if progress:
                with suppress(Exception):
                    progress.close()
            self.idle.set()
            return True


def _fault(error: Exception) -> Ending:
    return Ending(FAILURE, Stop.FAULT, f"It could not be started. {error}")
