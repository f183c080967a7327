"""The launcher's side of `tracer_main`."""

import json
import os
import subprocess
from contextlib import suppress

from .._claim.pin import unpinned
from .._history.folder import JOB_VARIABLE
from .._os import helper


class Refusal(Exception):
    """Why a job is not parked, as the end of a sentence. It is unharmed."""

    def __init__(self, why: str, *, lasting: bool = False) -> None:
        super().__init__(why)
        self.lasting = lasting


class Tracer:
    def __init__(self) -> None:
        env = unpinned(os.environ)
        for name in (JOB_VARIABLE, "CUDA_VISIBLE_DEVICES"):
            env.pop(name, None)
        self._channel, self._process = helper.start("_parking.tracer_main", env=env)
        self.pid = self._process.pid
        #: The signal for which it has killed the job, if it has.
        self.ended_by = 0

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def order(self, name: str, *arguments: object) -> None:
        """It returns when that is done. The names are those of the methods in `tracer_main`."""
        with suppress(OSError):
            if self.is_alive:
                os.write(self._channel.fd, json.dumps([name, *arguments]).encode() + b"\n")
        answer = self._hear()
        if answer is None:
            self._process.wait()
            raise Refusal("the process that was to hold it has ended")
        if answer:
            raise Refusal(str(answer["refused"]), lasting=bool(answer["lasting"]))

    def step_aside(self) -> None:
        """End it, and leave the job stopped."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """Once the job runs again, or has been killed."""
        if not self.is_alive:
            self._hear()
        self._channel.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)

    def _hear(self) -> dict[str, object] | None:
        line = b""
        with suppress(OSError):
            while not line.endswith(b"\n") and (more := os.read(self._channel.fd, 1)):
                line += more
        answer = json.loads(line) if line.endswith(b"\n") else None
        if answer and "ended_by" in answer:
            self.ended_by = answer["ended_by"]
            return None
        return answer
