"""One task of an `Executor`, and the ending of its future."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from typing_extensions import override

from .._core.request import Identity
from ..errors import GpuSessionError
from .family import Family
from .giving_way import GivingWay
from .messages import Surroundings
from .packing import Piece
from .worker import Worker

T = TypeVar("T")
SETTLING_THREAD = "gpusession-result"


class TaskFuture(Future[T]):
    """Callbacks take turns, and one that exits does not keep the later ones from running."""

    def __init__(self, turns: AbstractContextManager[object]) -> None:
        super().__init__()
        self._turns = turns

    @override
    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        def guarded(future: Future[T]) -> None:
            try:
                ours = threading.current_thread().name == SETTLING_THREAD
                with self._turns if ours else nullcontext():
                    fn(future)
            except BaseException:
                if threading.current_thread() is threading.main_thread():
                    raise  # Ctrl-C or an exit is meant for the program.
                logging.getLogger("concurrent.futures").exception("a callback of %r raised", future)

        super().add_done_callback(guarded)


@dataclass(eq=False)
class Task:
    future: Future[Any]
    name: str
    identity: Identity
    call: list[Piece]
    surroundings: Surroundings
    #: When its wait for a GPU is over, by the monotonic clock.
    deadline: float
    submitted: float = field(default_factory=time.time)
    worker: Worker | None = None
    #: What the history keeps of its lease, as its worker has last told.
    summary: Mapping[str, Any] = field(default_factory=dict)
    #: How often it has been started, and the budget with which it last ran out of memory.
    attempts: int = 0
    too_little: int = 0
    #: When its `max_time` is up; and after that, the processes that have been asked to end.
    stop_at: float = math.inf
    parking: GivingWay | None = None
    stopping: Family | None = None
    #: Whether its worker has been told to claim, and whether that stands in line.
    begun: bool = False
    in_line: bool = False
    #: Once it has answered, when its process must be gone.
    exit_by: float | None = None

    @property
    def seconds_left(self) -> float:
        """Of its `max_time`, which does not count the time for which it is parked."""
        return (
            self.stop_at + (self.parking.parked_seconds if self.parking else 0) - time.monotonic()
        )

    def settle(self, outcome: Callable[[], Any]) -> None:
        """Give the future what *outcome* returns or raises. Both can run the user's code."""
        with suppress(InvalidStateError):  # The user has set it themselves.
            try:
                result = outcome()
            except Exception as error:
                self.future.set_exception(error)
            except BaseException as error:  # It would end the caller that asks for the result.
                problem = GpuSessionError(f"Unpickling the task's result raised {error!r}.")
                self.future.set_exception(problem)
            else:
                self.future.set_result(result)
