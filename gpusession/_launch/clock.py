"""A clock that counts only the time in which a job could run."""

import time

#: Seconds. The clock must be advanced at least this often for as long as it matters.
TICK = 0.25


class RunningClock:
    """Leaves out the time in which the job was parked or paused, or its launcher stood still.

    A launcher stands still with its job at Ctrl-Z, or when it is itself inside a job that is
    parked. Nothing tells it so. It only finds that much time has passed in which it used no CPU.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._time, self._cpu_time = time.monotonic(), time.process_time()
        self._parked_seconds = 0.0

    def advance(self, parked_seconds: float) -> None:
        """Brings `seconds` up to date. *parked_seconds* is the job's total so far."""
        now, cpu_time = time.monotonic(), time.process_time()
        unparked = (now - self._time) - (parked_seconds - self._parked_seconds)
        awake = 1.5 * TICK + (cpu_time - self._cpu_time)
        self.seconds += max(0, min(unparked, awake))
        self._time, self._cpu_time, self._parked_seconds = now, cpu_time, parked_seconds
