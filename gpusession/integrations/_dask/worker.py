"""The program that runs under a worker's lease, already pinned and capped."""

import asyncio
import json
import logging
import os
import signal
import sys
from contextlib import suppress
from typing import Any

from distributed.core import Status
from tornado.ioloop import PeriodicCallback

from ..._claim.pin import LEASE_VARIABLE
from ..._executor import lifeline
from ..._gpu.machine import Machine
from ...errors import GpuSessionError
from . import network, nodes
from .giving_way import must_leave
from .messages import Settings

#: Milliseconds between two looks at the host's line.
_PERIOD = 200


class Worker(nodes.Worker):
    """A worker that starts no task while its room is wanted, and then asks to leave."""

    status: Status

    def __init__(self, name: str, settings: Settings) -> None:
        security = network.security(settings.certificate, settings.key)
        super().__init__(settings.scheduler, name, settings.address, security)
        self._machine, self._lease_id = Machine(), os.environ[LEASE_VARIABLE]
        self._has_had_a_task = False
        self.periodic_callbacks["gpusession"] = PeriodicCallback(self._give_way, _PERIOD)

    async def execute(self, *arguments: Any, **options: Any) -> Any:
        self._has_had_a_task = True
        return await super().execute(*arguments, **options)

    async def close(self, *arguments: Any, **options: Any) -> Any:
        """Ends at once if a task is running, since its thread cannot be stopped."""
        if self.active_keys:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        return await super().close(*arguments, **options)

    def _give_way(self) -> None:
        if self.status not in (Status.running, Status.paused):
            return
        if not self._must_leave():
            status = Status.running  # Another worker may have left in our place.
        elif self.state.all_running_tasks:
            status = Status.paused
        else:
            status = Status.closing_gracefully  # `Pool` saves our results, and then closes us.
        if status != self.status:
            self.status = status

    def _must_leave(self) -> bool:
        # A turn is worth one task. Otherwise a long line would leave the sweep none at all.
        if self._has_had_a_task:
            with suppress(GpuSessionError):  # While the ledger cannot be read, nobody is granted.
                return must_leave(self._machine, self._lease_id)
        return False


async def _work(name: str, settings: Settings) -> None:
    worker = Worker(name, settings)
    # Only now, so that a file of the user's such as `distributed.py` hides nothing that we need.
    if settings.folder and os.path.isdir(settings.folder):
        os.chdir(settings.folder)
    else:
        os.chdir(os.path.expanduser("~"))
    sys.path[:0] = [path for path in settings.import_paths if path not in sys.path]
    await worker
    await worker.finished()


def main() -> None:
    if not (order := sys.stdin.buffer.readline()):
        sys.exit("A Dask worker can be started only by its cluster.")
    name, fields = json.loads(order)
    lifeline.die_with_launcher(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    logging.getLogger("distributed").setLevel(logging.WARNING)
    asyncio.run(_work(name, Settings(**fields)))


if __name__ == "__main__":
    main()
