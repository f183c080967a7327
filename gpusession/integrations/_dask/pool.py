"""How many workers a cluster asks for, and when they leave. Dask decides who runs which task."""

import asyncio
import time
from collections.abc import Coroutine, Sequence
from typing import Any

from dask.typing import Key
from distributed import SchedulerPlugin
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from ..._core.durations import show_limit
from ...errors import AcquireTimeoutError, InvalidRequestError, NoGpuError, TaskTimeoutError
from .host import Host, Launch, Stage, wait_until
from .nodes import KEEPER, Keeper, Scheduler
from .results import Results

#: Seconds between two looks at the scheduler.
_PERIOD = 0.1
#: Seconds for which a worker waits for another task. A script often submits in a loop.
_IDLE = 2
#: Seconds in which a worker has to exit by itself, once Dask has closed it.
_EXIT = 3


def no_host_error(hosts: Sequence[Host]) -> NoGpuError:
    causes = "".join(f"\n{host.name}: {host.error}" for host in hosts)
    return NoGpuError(f"None of the hosts can serve this request.{causes}")


class _FirstTasks(SchedulerPlugin):
    """Notes at once that a new worker has a task, since it may crash before the pool's next look.

    That would pass for a worker that could not start, and its host would get no more.
    """

    def __init__(self, scheduler: Scheduler, hosts: Sequence[Host]) -> None:
        self._scheduler, self._hosts = scheduler, hosts

    def transition(self, key: Key, start: Any, finish: Any, *arguments: Any, **_: Any) -> None:
        if finish == "processing" and (worker := self._scheduler.tasks[key].processing_on):
            for host in self._hosts:
                launch = host.launches.get(str(worker.name))
                if launch and launch.stage is Stage.STARTING:
                    launch.note_work()


class Pool:
    """Keeps one request in each host's line for as long as tasks wait."""

    def __init__(
        self,
        scheduler: Scheduler,
        keeper: Keeper,
        hosts: Sequence[Host],
        max_workers: float,
        max_time: float,
    ) -> None:
        self._scheduler, self._hosts = scheduler, hosts
        self._max_workers, self._max_time = max_workers, max_time
        self._results = Results(scheduler, keeper)
        scheduler.add_plugin(self._results)
        scheduler.add_plugin(_FirstTasks(scheduler, hosts))
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, has_changed: asyncio.Event) -> None:
        while True:
            await wait_until(has_changed.wait(), _PERIOD)
            has_changed.clear()
            await self._remove_orphans()
            for host in self._hosts:
                for launch in host.at(Stage.STARTING, Stage.WORKING):
                    self._look_after(host, launch)
            self._ask_for_workers()
            self._fail_hopeless_tasks()

    async def close(self) -> None:
        """Ends all workers. Those without a task get a moment to exit by themselves."""
        for task in self._tasks:
            task.cancel()
        exits = []
        for host in self._hosts:
            for launch in host.launches.values():
                if worker := self._worker_of(launch):
                    self._scheduler.close_worker(worker.address)
                if launch.stage in (Stage.WORKING, Stage.LEAVING):
                    exits.append(launch.ended.wait())
                else:
                    host.stop(launch)
        await wait_until(asyncio.gather(*exits), _EXIT)

    def _worker_of(self, launch: Launch) -> WorkerState | None:
        return self._scheduler.workers.get(self._scheduler.aliases.get(launch.name, ""))

    def _count(self, *stages: Stage) -> int:
        return sum(len(host.at(*stages)) for host in self._hosts)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _remove_orphans(self) -> None:
        """Removes the workers of lost hosts. If a link is silent, Dask would wait for them."""
        names = {KEEPER, *(name for host in self._hosts for name in host.launches)}
        for worker in list(self._scheduler.workers.values()):
            if worker.name not in names:
                await self._scheduler.remove_worker(
                    worker.address, expected=True, stimulus_id="gpusession"
                )

    def _look_after(self, host: Host, launch: Launch) -> None:
        worker, now = self._worker_of(launch), time.monotonic()
        if worker is None:
            if launch.stage is Stage.WORKING:  # It has died.
                self._leave(host, launch, None)
            return
        if worker.status is Status.init:
            return
        if launch.stage is Stage.STARTING or worker.processing:
            launch.note_work()
        overdue = [task for task, seconds in worker.executing.items() if seconds > self._max_time]
        if overdue:
            limit = show_limit(self._max_time)
            self._scheduler.handle_worker_status_change(Status.paused, worker, "gpusession")
            self._scheduler.fail(overdue, TaskTimeoutError(f"The task ran for more than {limit}."))
        if overdue or worker.status is Status.closing_gracefully or now > launch.busy_at + _IDLE:
            self._leave(host, launch, worker)

    def _leave(self, host: Host, launch: Launch, worker: WorkerState | None) -> None:
        launch.stage = Stage.LEAVING
        own_requests = []
        if worker:
            if worker.status is Status.closing_gracefully:
                # It gives way to somebody, whom our own request in that line must not get ahead of.
                own_requests = host.at(Stage.WAITING)
            status = Status.closing_gracefully
            self._scheduler.handle_worker_status_change(status, worker, "gpusession")
        for request in own_requests:
            host.stop(request)
        self._in_background(self._see_off(host, launch, worker, own_requests))

    async def _see_off(
        self, host: Host, launch: Launch, worker: WorkerState | None, after: Sequence[Launch]
    ) -> None:
        for request in after:
            await wait_until(request.ended.wait(), _EXIT)
        if worker:
            await self._results.save_and_remove(worker)
        await wait_until(launch.ended.wait(), _EXIT)
        host.stop(launch)

    def _ask_for_workers(self) -> None:
        unserved = self._backlog - self._count(Stage.STARTING)
        allowed = self._max_workers - self._count(Stage.STARTING, Stage.WORKING, Stage.LEAVING)
        wanted = min(unserved, allowed)
        for host in self._hosts:
            for launch in host.at(Stage.GRANTED):
                if wanted > 0:
                    host.start(launch)
                    wanted -= 1
        # Nobody knows which host will have room first, so a request stands in every line.
        for host in self._hosts:
            if wanted <= 0:
                for launch in host.at(Stage.WAITING, Stage.GRANTED):
                    host.stop(launch)
            elif host.can_queue and not host.at(Stage.WAITING, Stage.WITHDRAWN):
                host.queue()

    @property
    def _backlog(self) -> int:
        return len(self._scheduler.queued) + len(self._scheduler.unrunnable)

    def _waiting_tasks(self) -> list[TaskState]:
        return [*self._scheduler.queued, *self._scheduler.unrunnable]

    def _fail_hopeless_tasks(self) -> None:
        scheduler = self._scheduler
        tied = [
            task
            for task in scheduler.unrunnable
            if not (scheduler.is_rootish(task) or task.loose_restrictions)
        ]
        if tied:
            problem = "No worker has the name or the resources that this task asks for."
            fix = "Workers come and go, and each has the lease that `Cluster` was asked for."
            scheduler.fail(tied, InvalidRequestError(problem, fix=fix))
        workers = self._count(Stage.GRANTED, Stage.STARTING, Stage.WORKING, Stage.LEAVING)
        if workers or not self._backlog:
            # While there is a worker the tasks get their turn, however long other requests wait.
            for host in self._hosts:
                host.timed_out = None
        elif all(host.error for host in self._hosts):
            scheduler.fail(self._waiting_tasks(), no_host_error(self._hosts))
        elif all(host.error or host.timed_out for host in self._hosts):
            causes = "".join(f"\n{h.name}: {h.error or h.timed_out}" for h in self._hosts)
            error = AcquireTimeoutError(f"No host had room in time.{causes}")
            scheduler.fail(self._waiting_tasks(), error)
            for host in self._hosts:
                host.forget_timeout()
