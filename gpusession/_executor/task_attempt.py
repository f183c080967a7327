"""One attempt of a task: the `Attempt` that every job has, and the worker that it runs in."""

from collections.abc import Callable
from typing import Any

from .._core.durations import show_limit
from .._core.lifecycle import Ending, Finish, Retry, State, Stop
from .._core.request import Request
from .._core.text import inert
from .._launch.attempt import Attempt, Limits
from ..errors import GpuSessionError, TaskTimeoutError
from .futures import raiser
from .messages import Ready, Result
from .task import Task
from .worker import Worker
from .worker_lease import MachineView, WorkerLease

INTERRUPTED = "The task was ended by Ctrl-C."
CANCELLED = "The task was cancelled."
#: Seconds that a worker may take to exit after it has returned a value, and after it has raised.
_EXIT_TIMEOUT, _EXIT_TIMEOUT_AFTER_ERROR = 30, 5


class TaskAttempt:
    def __init__(
        self,
        task: Task,
        worker: Worker,
        ready: Ready,
        request: Request,
        limits: Limits,
        view: MachineView,
    ) -> None:
        assert ready.lease is not None
        assert ready.figures is not None
        self.task, self.worker, self._limits = task, worker, limits
        self._lease = WorkerLease(ready.lease, ready.figures, view)
        self.attempt = Attempt(task.recorder, self._lease, request, limits, inert(task.name))

    def start(self) -> bool:
        """Sends the call. Returns False if `gpusession cancel` has come first."""

        def send_call() -> int:
            task, token = self.task, self.task.recorder.token
            path = token.path if token else None
            id = task.recorder.key.id if task.recorder.key else None
            self.worker.call(task.call, token=path, job_id=id, setup=task.setup, output=task.output)
            return self.worker.child.pid

        return self.attempt.start(send_call, pid=self.worker.child.pid)

    def take_result(self, result: Result) -> None:
        """The future is settled only once the process is gone, and its lease with it."""
        if result.figures:
            self._lease.take_final_figures(result.figures)
        self.attempt.expect_exit(_EXIT_TIMEOUT_AFTER_ERROR if result.has_raised else _EXIT_TIMEOUT)

    def withdraw(self) -> None:
        """Ends a worker that has given its lease back."""
        self.attempt.withdraw()
        self.worker.end()

    def conclude(self) -> Retry | Callable[[], Any]:
        """Ends the worker. Returns a retry, or the function that gives the future's outcome."""
        self.attempt.close()
        ending = self._ending(self.worker.end())
        conclusion = self.attempt.conclude(ending)
        if isinstance(conclusion, Retry):
            return conclusion
        error = self._error_instead_of_outcome(ending, conclusion)
        return raiser(error) if error else self.worker.outcome

    def _ending(self, exit_code: int | None) -> Ending:
        result = self.worker.result
        if result is None:
            ending = self.attempt.ending(exit_code)
            if ending.code or ending.stop:
                return ending
            # It called `os._exit(0)`, or its code was lost with the fork server.
            return ending._replace(stop=Stop.FAULT, note="Its process ended without a result.")
        seen = self.attempt.ending(result.ending.code)
        stop = seen.stop or result.ending.stop
        ending = result.ending._replace(code=seen.code, stop=stop, note=seen.note)
        if ending.code and not (ending.stop or ending.out_of_memory):
            from .._explain import explain

            causes = (cause.cause for cause in explain(self.worker.traceback))
            return ending._replace(cause=next(causes, None))
        return ending

    def _error_instead_of_outcome(self, ending: Ending, finish: Finish) -> Exception | None:
        if finish.state is State.TIMEOUT:
            limit = show_limit(self._limits.max_time)
            return TaskTimeoutError(f"The task was ended at its limit of {limit}.")
        if self.worker.result:
            return None
        if ending.stop is Stop.CTRL_C:
            return GpuSessionError(INTERRUPTED)
        if finish.state is State.CANCELLED and self.task.recorder.cancel_requested_at():
            return GpuSessionError(CANCELLED)
        if note := self.attempt.ending(None).note:
            return GpuSessionError(f"The task did not finish. {note}")
        return None
