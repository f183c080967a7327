"""One sweep on several servers, with Dask's scheduler and each server's own line."""

import asyncio
import atexit
import logging
import math
import os
import site
import sys
import traceback
from collections.abc import Coroutine, Iterable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, Literal, NoReturn

from distributed.core import rpc
from distributed.deploy.cluster import Cluster as _DaskCluster
from distributed.utils import silence_logging_cmgr

from .._caps import console
from .._claim.caller import program_name
from .._core.request import parse_count, parse_max_time, parse_request
from .._os import ssh
from .._os.files import current_folder
from ..errors import IncompatibleError, InvalidRequestError
from ._dask import network
from ._dask.host import Host
from ._dask.messages import Settings
from ._dask.nodes import KEEPER, Keeper, Scheduler
from ._dask.pool import Pool, no_host_error

__all__ = ["Cluster"]


class Cluster(_DaskCluster):
    """A Dask cluster whose workers each wait for a lease on one of *hosts*.

    Pass it to `distributed.Client`. The constructor logs in to every host, names those that cannot
    serve, and raises `NoGpuError` if none can. Workers are asked for only while tasks wait.

    Args:
        hosts: Names as ``ssh`` takes them. ``"localhost"`` is this machine, and needs no ``ssh``.
        mem: Each worker's budget, as for `acquire`, but not ``"auto"``.
        count: How many GPUs each worker has.
        devices: The indices or UUIDs to choose from, on every host.
        model: A part of a GPU's name, or several in order of preference.
        priority: With ``"low"``, workers wait behind all normal requests.
        mps: Run the workers under NVIDIA MPS.
        strict: End a worker that exceeds its budget or leaves its GPU.
        label: What others see beside the leases. By default, the script and the cluster's name.
        timeout: How long tasks wait while no host has room, and then raise `AcquireTimeoutError`.
        max_time: How long a task may run, before it is ended and raises `TaskTimeoutError`.
        max_workers: The most workers on all hosts together. By default, as many as fit.
        python: The path of the hosts' Python. By default, the same as that of this one.
        address: This machine's address, on which the scheduler listens. By default, the one by
            which ``ssh`` reaches the hosts.
        dashboard_port: Serve Dask's dashboard on this port of 127.0.0.1.
    """

    _supports_scaling = False

    def __init__(
        self,
        hosts: Iterable[str] | str,
        mem: float | int | str | None = None,
        *,
        count: int = 1,
        devices: Iterable[int | str] | int | str | None = None,
        model: str | Iterable[str] | None = None,
        priority: Literal["normal", "low"] = "normal",
        mps: bool = False,
        strict: bool = False,
        label: str | None = None,
        timeout: float | str | None = None,
        max_time: float | str | None = None,
        max_workers: int | None = None,
        python: str | os.PathLike[str] | None = None,
        address: str | None = None,
        dashboard_port: int | None = None,
    ) -> None:
        if os.name != "posix":
            raise IncompatibleError(
                "A Dask cluster cannot be started from Windows.", fix="Use WSL."
            )
        self._options = _options_of_run(
            mem,
            count=count,
            devices=devices,
            model=model,
            priority=priority,
            mps=mps,
            label=label,
            timeout=timeout,
            strict=strict,
        )
        self._max_time = parse_max_time(max_time)
        self._max_workers = (
            math.inf if max_workers is None else parse_count("max_workers", max_workers)
        )
        self._host_names, self._python = ssh.parse_hosts(hosts), ssh.parse_python(python)
        self._address = None if address is None else network.own_address(address)
        self._dashboard_port = _checked_port(dashboard_port)
        self._keys = network.new_keys()
        #: What a `Client` needs to connect. `Client(cluster)` finds it here.
        self.security = network.security(*self._keys)
        self._cleanup = AsyncExitStack()
        self._starting: asyncio.Task[Any] | None = None

        super().__init__()
        self._options.setdefault("label", f"{program_name()} on Dask {self.name}")
        self._loop_runner.start()
        atexit.register(self.close)
        try:
            self.sync(self._start)
        except BaseException:
            self.close()
            raise

    def close(self, timeout: float | None = None) -> Any:
        """Ends all workers, running tasks included, and gives their leases back."""
        atexit.unregister(self.close)
        closing = super().close(timeout)
        if not self.asynchronous:
            self._loop_runner.stop()
        return closing

    def scale(self, n: int) -> NoReturn:
        """Raises, since the number of workers follows the tasks and the room."""
        raise InvalidRequestError("This cluster scales by itself.", fix="Give it max_workers.")

    def adapt(self, *arguments: Any, **options: Any) -> NoReturn:
        """Raises, like `scale`."""
        self.scale(0)

    @property
    def dashboard_link(self) -> str:
        """The dashboard's URL, or nothing if there is none."""
        port = self.scheduler_info.get("services", {}).get("dashboard")
        return f"http://{network.LOOPBACK}:{port}/status" if port else ""

    def __await__(self) -> Any:
        """The constructor has started it already."""
        yield from ()
        return self

    async def _start(self) -> None:
        self._starting, cleanup = asyncio.current_task(), self._cleanup
        cleanup.enter_context(silence_logging_cmgr(logging.WARNING))
        has_changed = asyncio.Event()
        hosts = [Host(name, self._python, has_changed.set) for name in self._host_names]
        cleanup.push_async_callback(_disconnect, hosts)
        await asyncio.gather(*(host.connect() for host in hosts))
        if all(host.error for host in hosts):
            raise no_host_error(hosts)

        address = self._address or _address_seen_by(hosts)
        scheduler = Scheduler(address, self.security, self._dashboard_port)
        await cleanup.enter_async_context(scheduler)
        keeper = Keeper(scheduler.address, KEEPER, address, self.security)
        await cleanup.enter_async_context(keeper)

        folder = current_folder()
        places = folder, _own_import_paths(folder)
        settings = Settings(scheduler.address, *self._keys, self._options, *places)
        await asyncio.gather(*(host.configure(settings) for host in hosts))
        if all(host.error for host in hosts):
            raise no_host_error(hosts)
        for host in hosts:
            if host.error:
                console.say(f"{host.name} is left out. {host.error}")
            else:
                self._keep_running(host.follow(settings))

        pool = Pool(scheduler, keeper, hosts, self._max_workers, self._max_time)
        cleanup.push_async_callback(pool.close)
        self._keep_running(pool.run(has_changed))
        connection = self.security.get_connection_args("client")
        self.scheduler_comm = rpc(scheduler.address, connection_args=connection)
        await super()._start()
        self._starting = None

    def _keep_running(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs *work* until the cluster is closed. If it fails, nothing is left waiting for it."""

        def close_on_failure(task: "asyncio.Task[None]") -> None:
            if not task.cancelled() and (error := task.exception()):
                trace = "".join(traceback.format_exception(error)).rstrip()
                console.say(f"the cluster is closed, since looking after it has failed.\n{trace}")
                self.loop.add_callback(self._close)

        task = asyncio.create_task(work)
        task.add_done_callback(close_on_failure)
        self._cleanup.push_async_callback(_cancel, task)

    async def _close(self) -> None:
        if self._starting:  # Ctrl-C has come during the start.
            await _cancel(self._starting)
        await super()._close()
        await self._cleanup.aclose()


def _options_of_run(mem: Any, *, strict: bool, **arguments: Any) -> dict[str, Any]:
    """Checks the request, and returns it as plain values that can be sent to a host."""
    request = parse_request(mem, **arguments)
    if request.auto:
        raise InvalidRequestError(
            f"mem={mem!r} cannot work on Dask: a worker keeps one budget for all its tasks, so "
            "none could be measured by itself or started again with more.",
            fix="Give a size. `gpusession run` shows the peak of one task.",
        )
    if strict not in (True, False):
        raise InvalidRequestError(f"strict={strict!r} is not valid.", fix="Give True or False.")
    size = request.size
    options = {
        "mem": size and (size.nbytes or size.share),
        "count": request.count,
        "devices": request.devices,
        "model": request.models or None,
        "priority": "low" if request.low else None,
        "mps": request.mps or None,
        "strict": bool(strict) or None,
        "label": request.label,
        "timeout": request.timeout,
    }
    return {name: value for name, value in options.items() if value is not None}


def _checked_port(port: int | None) -> int | None:
    if port is not None and (type(port) is not int or not 0 <= port < 2**16):
        fix = "Give a port, 0 for any that is free, or None for no dashboard."
        raise InvalidRequestError(f"dashboard_port={port!r} is not valid.", fix=fix)
    return port


def _own_import_paths(folder: str | None) -> list[str]:
    """Returns `sys.path` without what belongs to this Python, since the hosts have their own."""
    installation = sys.prefix, sys.base_prefix, site.getuserbase()
    return [
        path
        for path in (str(Path(folder or os.sep, entry)) for entry in sys.path)
        if not any(Path(path).is_relative_to(root) for root in installation)
        if "dask-scratch-space" not in path  # Dask's scheduler adds a folder of its own.
    ]


def _address_seen_by(hosts: Iterable[Host]) -> str:
    """Returns the address from which the first host has seen ssh come."""
    for host in hosts:
        if not host.error and host.name != ssh.LOCAL:
            if host.client_address in ("", "UNKNOWN"):  # As sshd says behind some proxies.
                problem = f"{host.name} cannot tell from which address ssh has come."
                raise InvalidRequestError(problem, fix=network.ASK_FOR_ADDRESS)
            return network.own_address(host.client_address)
    return network.LOOPBACK


async def _disconnect(hosts: Iterable[Host]) -> None:
    await asyncio.gather(*(host.disconnect() for host in hosts))


async def _cancel(task: "asyncio.Task[Any]") -> None:
    task.cancel()
    await asyncio.wait([task])
