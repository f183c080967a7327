"""Copying results to the keeper, so that no lease is held for their sake."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from typing import Any

from dask.typing import Key
from distributed import SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState
from distributed.utils_comm import gather_from_workers

from ...errors import GpuSessionError
from .nodes import Keeper, Scheduler


class Results(SchedulerPlugin):
    """A result that a client holds is copied at once, and any other when its worker leaves."""

    def __init__(self, scheduler: Scheduler, keeper: Keeper) -> None:
        self._scheduler, self._keeper = scheduler, keeper
        self._keeper_state = scheduler.workers[keeper.address]
        self._copies: dict[Key, asyncio.Task[None]] = {}
        #: How often each result was left behind on a worker that was alive.
        self._losses: Counter[Key] = Counter()

    def transition(self, key: Key, start: Any, finish: Any, *arguments: Any, **_: Any) -> None:
        if (start, finish) == ("processing", "memory") and self._scheduler.tasks[key].who_wants:
            self._copy([self._scheduler.tasks[key]])

    async def save_and_remove(self, worker: WorkerState) -> None:
        """Copies all that only this worker has, and then takes it out of the cluster."""
        for _ in range(2):  # A task may finish, or a copy that was under way may fail, meanwhile.
            if copies := self._copy(worker.has_what):
                await asyncio.wait(copies)
        lost = [task for task in worker.has_what if task.who_has == {worker}]
        self._losses.update(task.key for task in lost)
        await self._scheduler.remove_worker(worker.address, expected=True, stimulus_id="gpusession")
        error = GpuSessionError(
            f"The result of this task could not be fetched from the worker {worker.name}.",
            fix=f"It must be possible to pickle it, and to connect to {worker.address} from here.",
        )
        # Dask computes a lost result again, which would otherwise go on for ever.
        self._scheduler.fail((task for task in lost if self._losses[task.key] > 1), error)

    def close(self) -> Any:
        for copy in self._copies.values():
            copy.cancel()
        return super().close()

    def _copy(self, tasks: Iterable[TaskState]) -> list[asyncio.Task[None]]:
        """Starts a copy of each result that needs one, and returns those that are under way."""
        missing = [task for task in tasks if self._keeper_state not in (task.who_has or ())]
        for task in missing:
            if task.key not in self._copies:
                self._copies[task.key] = asyncio.create_task(self._fetch(task))
        return [self._copies[task.key] for task in missing]

    async def _fetch(self, task: TaskState) -> None:
        """Dask's own `gather_on_worker` would warn of a result that is released on the way."""
        try:
            sources = [worker.address for worker in task.who_has or ()]
            data, *_ = await gather_from_workers({task.key: sources}, rpc=self._keeper.rpc)
            if data and task.state == "memory" and self._keeper_state not in task.who_has:
                self._keeper.update_data(data, stimulus_id="gpusession")
                self._scheduler.add_replica(task, self._keeper_state)
        finally:
            del self._copies[task.key]
