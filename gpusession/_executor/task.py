"""One task of an `Executor`, from its `submit` to its last attempt."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from .._core.lifecycle import Kind
from .._core.request import Identity
from .._store.recorder import Recorder
from .._store.transitions import NewJob
from .messages import ProcessSettings
from .output import Destination
from .pickling import Chunk
from .worker import Worker


@dataclass(eq=False)
class Task:
    future: Future[Any]
    name: str
    label: str
    identity: Identity
    call: list[Chunk]
    settings: ProcessSettings
    #: The script's pickled `Setup`, and where output goes that the worker cannot write itself.
    setup: bytes
    output: Mapping[str, Destination]
    #: When its wait for a GPU is over, by the monotonic clock.
    deadline: float
    #: What tells it from the other tasks of its function, in the history.
    arguments: str | None = None
    submitted: float = field(default_factory=time.time)
    #: While it waits: its worker, whether that was told to claim, and whether it stands in line.
    worker: Worker | None = None
    is_claiming: bool = False
    is_in_line: bool = False
    #: Whether its future has been set running, after which that cannot be cancelled.
    has_begun: bool = False
    #: The budget with which it last ran out of memory.
    too_little: int = 0
    _recorder: Recorder | None = None

    @property
    def recorder(self) -> Recorder:
        """It is made on first use. Most of a long sweep's tasks are not in the store yet."""
        if self._recorder is None:
            job = NewJob(Kind.TASK, self.submitted, self.label, self.name, self.settings.folder)
            self._recorder = Recorder(job._replace(arguments=self.arguments))
        return self._recorder

    def begin(self) -> bool:
        """Returns False if the future has been cancelled, or has been ended by the user."""
        if self.future.done() and not self.future.cancelled():
            return False
        self.has_begun = self.has_begun or self.future.set_running_or_notify_cancel()
        return self.has_begun

    def take_future(self) -> Future[Any]:
        """A task that has ended may be remembered for a while, and must not keep its result."""
        future, self.future = self.future, Future()
        return future

    def take_worker(self) -> Worker | None:
        worker, self.worker = self.worker, None
        self.is_claiming = self.is_in_line = False
        return worker
