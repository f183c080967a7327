"""The futures of tasks, and the threads that settle them."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NoReturn, TypeVar

from typing_extensions import override

from ..errors import GpuSessionError

T = TypeVar("T")
_THREAD_NAME = "gpusession-result"


class TaskFuture(Future[T]):
    """Callbacks take turns, and one that exits does not keep the later ones from running."""

    def __init__(self, turns: AbstractContextManager[object]) -> None:
        super().__init__()
        self._turns = turns

    @override
    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        def guarded(future: Future[T]) -> None:
            try:
                is_ours = threading.current_thread().name == _THREAD_NAME
                with self._turns if is_ours else nullcontext():
                    fn(future)
            except BaseException:
                if threading.current_thread() is threading.main_thread():
                    raise  # Ctrl-C or an exit is meant for the program.
                logging.getLogger("concurrent.futures").exception("a callback of %r raised", future)

        super().add_done_callback(guarded)


class Settler:
    """Settles futures in threads of its own.

    Unpickling a result and calling a callback run the user's code, which may take long or even wait
    for another task. The dispatcher has deadlines to keep meanwhile.
    """

    def __init__(self, when_settled: Callable[[], None]) -> None:
        self._when_settled = when_settled
        self._threads: set[threading.Thread] = set()
        self._lock = threading.Lock()
        #: How many futures have been given an exception.
        self.failed = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._threads)

    def is_own_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def settle(self, futures: Sequence[Future[Any]], outcome: Callable[[], Any]) -> None:
        """Gives each future what *outcome* returns or raises. It does not wait for that."""
        # Each is taken out in its turn, so that no thread keeps a result that the user has dropped.
        unsettled = deque(futures)

        def settle_in_order() -> None:
            for _ in range(len(unsettled)):
                self._start(lambda: self._settle(unsettled.popleft(), outcome), wait=1)

        if unsettled:
            self._start(settle_in_order, wait=0)

    def _start(self, work: Callable[[], None], wait: float) -> None:
        def run() -> None:
            try:
                work()
            finally:
                self._threads.remove(thread)
                self._when_settled()

        thread = threading.Thread(target=run, name=_THREAD_NAME, daemon=True)
        self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError:  # The interpreter is shutting down.
            run()
        else:
            thread.join(wait)

    def _settle(self, future: Future[Any], outcome: Callable[[], Any]) -> None:
        with suppress(InvalidStateError):  # The user has set it themselves.
            try:
                result = outcome()
            except Exception as error:
                self._fail(future, error)
            except BaseException as error:  # It would end the caller that asks for the result.
                self._fail(
                    future, GpuSessionError(f"Unpickling the task's result raised {error!r}.")
                )
            else:
                future.set_result(result)

    def _fail(self, future: Future[Any], error: Exception) -> None:
        with self._lock:
            self.failed += 1
        future.set_exception(error)


def raiser(error: Exception) -> Callable[[], NoReturn]:
    def raise_it() -> NoReturn:
        raise error.with_traceback(None)  # Or one error for many tasks would grow a line for each.

    return raise_it
