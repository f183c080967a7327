"""The launcher's side of `tracer_main`."""

import os
import subprocess
from contextlib import suppress
from typing import Any

from .._claim.pin import unpinned
from .._os import helper
from .._os.channel import Closed


class CannotPark(Exception):
    """Says why a job is not parked, as the end of a sentence. The job is unharmed."""

    def __init__(self, why: str, *, lasting: bool = False, by_chance: bool = False) -> None:
        """*by_chance* means that it was only caught at a bad moment."""
        super().__init__(why)
        self.lasting, self.by_chance = lasting, by_chance


class Tracer:
    def __init__(self) -> None:
        env = unpinned(os.environ)
        env.pop("CUDA_VISIBLE_DEVICES", None)
        self._process, self._channel = helper.start("_parking.tracer_main", env=env, only_path=())
        self.pid = self._process.pid
        #: The signal for which it has killed the job, if it has.
        self.ended_by = 0

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *arguments: object) -> None:
        """Calls a method of `tracer_main.TracedJob`, and blocks until that has returned."""
        self.begin(method, *arguments)
        self.finish()

    def begin(self, method: str, *arguments: object) -> None:
        if self.is_alive:
            self._channel.send([method, *arguments])

    @property
    def has_answered(self) -> bool:
        return self._channel.poll(0)

    def finish(self) -> None:
        """Blocks until the method that was begun has returned."""
        reply = self._receive()
        if reply is None:
            self._process.wait()
            raise CannotPark("the process that was to hold it has ended")
        if reply:
            raise CannotPark(reply["refused"], lasting=reply["lasting"])

    def step_aside(self) -> None:
        """Ends the tracer, and leaves the job stopped."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """Lets the tracer end. Call it once the job runs again, or has been killed."""
        if not self.is_alive:
            self._receive()
        self._channel.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)

    def _receive(self) -> dict[str, Any] | None:
        """Returns None if the tracer has ended."""
        reply: dict[str, Any] | Closed = self._channel.receive()
        if isinstance(reply, Closed):
            return None
        if "ended_by" in reply:
            self.ended_by = reply["ended_by"]
            return None
        return reply
