"""Dask's scheduler and the keeper, which both run in the client's process."""

import pickle
from collections.abc import Iterable
from typing import Any, NoReturn

import dask.config
import distributed
from distributed.core import Status
from distributed.scheduler import TaskState
from distributed.security import Security
from distributed.utils_comm import scatter_to_workers

from ...errors import InvalidRequestError
from . import network

KEEPER = "keeper"
_SETTINGS = {
    # A task that had been sent ahead would wait behind a long one, and be blamed for its crash.
    "distributed.scheduler.worker-saturation": 1.0,
    # It would drop the keeper's copies as superfluous.
    "distributed.scheduler.active-memory-manager.start": False,
    # A task may hold the GIL for long, and room may be long in coming. Agents see who is alive.
    "distributed.scheduler.worker-ttl": None,
    "distributed.scheduler.no-workers-timeout": None,
    "distributed.scheduler.contact-address": None,
}


class Worker(distributed.Worker):
    """A worker with one thread, which listens on one address and only with TLS."""

    def __init__(self, scheduler: str, name: str, address: str, security: Security) -> None:
        super().__init__(
            scheduler,
            name=name,
            host=network.as_host(address),
            protocol=network.PROTOCOL,
            security=security,
            nthreads=1,
            memory_limit=0,  # Dask would pause and resume it by a guess at its share of the RAM.
            death_timeout=60,
        )

    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        """Starts none. Dask has no setting for that."""


class Keeper(Worker):
    """Holds results, so that they outlive the workers. It stays paused, and so gets no task."""

    async def start_unsafe(self) -> "Keeper":
        # Results stay pickled. Loading one might start CUDA here, where there is no lease.
        self.rpc.deserialize = False
        self.periodic_callbacks.pop("profile", None)  # It would wake up a hundred times a second.
        await super().start_unsafe()
        self.status = Status.paused
        return self

    async def plugin_add(self, *arguments: Any, **options: Any) -> Any:
        """Leaves plugins out, since they prepare for tasks, perhaps by loading a model."""
        return {"status": "OK"}

    async def plugin_remove(self, name: str) -> Any:
        return {"status": "OK"}


class Scheduler(distributed.Scheduler):
    def __init__(self, address: str, security: Security, dashboard_port: int | None) -> None:
        self._dashboard_port = dashboard_port
        with dask.config.set(_SETTINGS):
            super().__init__(
                host=network.as_host(address),
                port=0,
                security=security,
                dashboard=dashboard_port is not None,
            )

    def start_http_server(self, routes: Any, *arguments: Any, **options: Any) -> None:
        if self._dashboard_port is not None:
            super().start_http_server(routes, f"{network.LOOPBACK}:{self._dashboard_port}")

    def is_rootish(self, ts: TaskState) -> bool:
        """Keeps every task here until a worker is free. Dask does so only for large groups."""
        return not (ts.resource_restrictions or ts.worker_restrictions or ts.host_restrictions)

    async def scatter(self, data: Any, workers: Any, client: str, *_: Any, **__: Any) -> Any:
        """Gives the data to the keeper, since there may be no other worker yet."""
        keys, who_has, nbytes = await scatter_to_workers([self.aliases[KEEPER]], data, rpc=self.rpc)
        self.update_data(who_has=who_has, nbytes=nbytes, client=client)
        return keys

    async def restart(self, *arguments: Any, **options: Any) -> NoReturn:
        """Refuses, since the keeper would be closed along with the workers."""
        problem = "This cluster's workers cannot be restarted or retired."
        raise InvalidRequestError(problem, fix="They leave by themselves when no task waits.")

    restart_workers = retire_workers = restart

    def fail(self, tasks: Iterable[TaskState], error: Exception) -> None:
        """Makes the futures of these tasks, which wait or run, raise *error*."""
        for task in list(tasks):
            if task.state in ("queued", "no-worker", "processing"):
                where = {"worker": task.processing_on.address} if task.processing_on else {}
                dependants = self.transition(
                    task.key,
                    "erred",
                    stimulus_id="gpusession",
                    exception=pickle.dumps(error),
                    cause=task.key,
                    **where,
                )
                self.transitions(dependants, "gpusession")
