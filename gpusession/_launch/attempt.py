"""One attempt of a job, from the start of its process to the record of its end.

`gpusession run`, a supervisor and an `Executor` each get a lease in their own way, and then use
this class. `_core.lifecycle` describes the life of which an attempt is a part.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from .._caps import console
from .._core.durations import show_limit
from .._core.lifecycle import Conclusion, Ending, Retry, Stop
from .._core.request import Request
from .._core.sizes import show
from .._os.process_tree import GRACE, ProcessTree
from .._parking.giving_way import GivingWay
from .._store.memory_samples import MemorySample
from .._store.recorder import Recorder
from .clock import TICK, RunningClock
from .lease_handle import LeaseHandle

#: Seconds between two visits to the store while the job runs.
_STORE_PERIOD = 5


class Limits(NamedTuple):
    max_time: float = math.inf
    #: Whether the job is ended if it leaves its budget or its GPU.
    strict: bool = False


class Attempt:
    """Starts, watches, limits, pauses, parks and ends one process under a lease.

    Call `start`, and then `poll` whenever `timeout` has passed, until the process has ended or
    `is_overdue`. Then call `close`, and give `conclude` the `ending` with whatever else is known.
    `poll` never waits for the job, so one thread can look after many attempts.
    """

    def __init__(
        self, recorder: Recorder, lease: LeaseHandle, request: Request, limits: Limits, name: str
    ) -> None:
        """*name* is what messages call the job."""
        self._recorder, self._lease, self._request = recorder, lease, request
        self._limits, self._name = limits, name
        self._clock = RunningClock()
        self._processes = ProcessTree(None)
        self._parking: GivingWay | None = None
        self._stop: Stop | None = None
        self._note: str | None = None
        #: By the running clock, when the process must be gone. It is set once the job is ending.
        self._exit_by: float | None = None
        self._until_sample = 0.02
        self._saved_peak: int | None = None
        self._store_visited = time.monotonic()
        self._faults: set[str] = set()

    def start(self, spawn: Callable[[], int], *, pid: int | None = None) -> bool:
        """Records the start, and calls *spawn*, which starts the job's code and returns its PID.

        *pid* is given if the process exists already. Returns False, without calling *spawn*, if the
        job is no longer queued.
        """
        if not self._recorder.start_attempt(self._lease.figures(), pid):
            return False
        is_new = pid is None
        pid = spawn()
        self._clock = RunningClock()
        self._processes = ProcessTree(pid, token=self._recorder.token_name)
        if is_new:
            self._recorder.note_process(pid)
        if self._recorder.cancel_requested_at():  # `cancel` may have found no process to end.
            self.stop(Stop.CANCEL)
        elif machine := self._lease.machine:
            lease, entry = self._lease.record, self._lease.entry
            self._parking = GivingWay(
                machine, lease, entry, self._request, self._recorder, pid, self._name
            )
        return True

    @property
    def timeout(self) -> float:
        """The seconds until the next call of `poll` is due."""
        due = [TICK, self._until_sample]
        if self._parking:
            due.append(self._parking.period)
        is_paused = self._parking is not None and self._parking.is_paused
        if self._exit_by is None and not (self._is_parked or is_paused):
            due.append(self._limits.max_time - self._clock.seconds)
        return max(0.01, min(due))

    @property
    def is_overdue(self) -> bool:
        """Whether the process should have ended by now, and is to be killed."""
        return self._exit_by is not None and self._clock.seconds >= self._exit_by

    def poll(self) -> None:
        """Does what is due. A fault of ours in here is reported, and does not end the job."""
        self._clock.advance(self._parking.seconds_given_up if self._parking else 0)
        if self._exit_by is not None:
            return
        for step in (self._give_way, self._measure, self._enforce_limits, self._visit_store):
            try:
                step()
            except Exception as error:
                if repr(error) not in self._faults:
                    self._faults.add(repr(error))
                    console.say(f"{self._name} runs on, but watching it has failed: {error!r}")

    def stop(self, why: Stop, note: str | None = None) -> None:
        """Asks all of the job's processes to end. The attempt is overdue after the grace period."""
        if self._stop is None:
            self._stop, self._note = why, note
            self.expect_exit(GRACE)
            self._processes.terminate()

    def expect_signal(self) -> None:
        """Says that the job has been sent a signal, on which it cannot act while it is paused."""
        if self._parking:
            self._parking.let_run(GRACE)

    def expect_exit(self, seconds: float) -> None:
        """Says that the job's work is over. It is no longer limited or parked."""
        if self._parking:
            self._parking.close()
        deadline = self._clock.seconds + seconds
        self._exit_by = min(deadline, self._exit_by or math.inf)

    def wait_for_the_rest(self) -> None:
        """Gives the other processes of a stopped job what is left of the grace period."""
        while self._stop and not self.is_overdue and not self._processes.is_gone():
            time.sleep(0.02)
            self.poll()

    def close(self) -> None:
        """Stops watching. What is left of a job that was stopped, parked or overdue is killed."""
        if self._parking:
            self._parking.close()
        if self._stop or self.is_overdue:
            self._processes.kill()

    def ending(self, code: int | None) -> Ending:
        """Returns what the attempt itself knows of its end. *code* is the process's exit code."""
        ending = Ending(code, self._stop, self._note)
        return self._parking.amend(ending) if self._parking else ending

    def conclude(self, ending: Ending, sample: MemorySample | None = None) -> Conclusion:
        """Records the end, and returns whether the job is finished or queued again."""
        conclusion = self._recorder.conclude(ending, self._lease.figures(), sample)
        if isinstance(conclusion, Retry):
            console.say(
                f"{self._name} ran out of memory with {show(conclusion.too_little)}, so it is "
                "queued again. It will start from the beginning, with more."
            )
        return conclusion

    def withdraw(self) -> None:
        """Takes the attempt back, since its lease was given up before any of the job's code ran."""
        self.close()
        self._recorder.withdraw_attempt()

    @property
    def _is_parked(self) -> bool:
        return self._parking is not None and self._parking.is_parked

    def _give_way(self) -> None:
        if self._parking:
            self._parking.tick()

    def _measure(self) -> None:
        if self._is_parked:
            self._until_sample = math.inf
        else:
            self._until_sample = self._lease.measure(self._clock.seconds)

    def _enforce_limits(self) -> None:
        breach = self._lease.breach() if self._limits.strict else None
        if breach:
            self._stop_and_say(Stop.STRICT, f"{breach} It is ended, as --strict asks.")
        elif self._clock.seconds >= self._limits.max_time:
            limit = show_limit(self._limits.max_time)
            self._stop_and_say(Stop.TIME_LIMIT, f"It was ended at its time limit of {limit}.")

    def _stop_and_say(self, why: Stop, note: str) -> None:
        console.say(f"{self._name}: {note}")
        self.stop(why, note)

    def _visit_store(self) -> None:
        if time.monotonic() < self._store_visited + _STORE_PERIOD:
            return
        self._store_visited = time.monotonic()
        self._recorder.touch()
        cancelled_at = self._recorder.cancel_requested_at()
        if cancelled_at and time.time() > cancelled_at + GRACE + 1:  # `cancel` was interrupted.
            self._processes.kill()
        figures = self._lease.figures()
        if figures.peak != self._saved_peak and not self._is_parked:
            self._saved_peak = figures.peak
            self._recorder.note_figures(figures)
