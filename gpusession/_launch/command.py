"""One attempt of a command. `gpusession run` and a supervisor differ only in how they start it."""

import os
import signal
import sys
import time
from collections.abc import Mapping
from typing import Protocol

from .._boot._gpusession_reports import JOB_ID_VARIABLE, JOB_VARIABLE, JUST_BEFORE
from .._caps import console
from .._claim.caller import Caller
from .._core.durations import show_duration
from .._core.lifecycle import CANNOT_RUN, NOT_FOUND, Conclusion, Ending, Stop, describe_code
from .._os.process_tree import ProcessTree, end_all
from .._store import memory_samples
from .._store.recorder import Recorder
from ..errors import InvalidRequestError
from . import command_checks
from .attempt import Attempt
from .child import Child
from .lease_handle import OwnLease
from .reports import Output, OutputFile, Reports
from .spec import Spec


class Launcher(Protocol):
    """What a command's launcher does in its own way."""

    @property
    def signals(self) -> Mapping[int, float]:
        """When each signal that was meant for the command has last come, by the monotonic clock."""

    def spawn(self, keep_open: list[int]) -> Child:
        """Starts the command, which must inherit these descriptors."""

    def reason_to_stop(self) -> tuple[Stop, str] | None:
        """Returns why the launcher wants the command ended, with a note, if it does."""

    def can_repeat(self) -> bool:
        """Returns whether the command could be started again. It is asked only if that is due."""


def claim(spec: Spec, caller: Caller) -> OwnLease:
    """Checks what can be checked of a command, and blocks until its lease is granted."""
    culprit = command_checks.hides_our_path(spec.argv)
    if culprit and not spec.request.mps:
        console.say(f"`{culprit}` drops PYTHONPATH, so PyTorch and TensorFlow will not be capped.")
    lease = OwnLease(spec.request._replace(builds=command_checks.builds_of(spec.argv)), caller)
    if spec.limits.strict and (why := lease.why_use_is_unknown()):
        lease.release()
        fix = "Use --mps, or neither." if sys.platform == "linux" else "Leave it out."
        raise InvalidRequestError(f"--strict cannot work: {why}.", fix=fix)
    return lease


class CommandAttempt:
    """Runs one attempt of a command, under a lease that this process holds."""

    def __init__(
        self, spec: Spec, lease: OwnLease, recorder: Recorder, launcher: Launcher, stderr: int = 2
    ) -> None:
        """*stderr* is the descriptor to which the command will write its errors."""
        self._spec, self._lease, self._recorder, self._launcher = spec, lease, recorder, launcher
        self._attempt = Attempt(recorder, lease, spec.request, spec.limits, "the command")
        self._child: Child
        self._heeded_signal = 0.0
        self._stderr = OutputFile(stderr)

    def run(self) -> Conclusion | None:
        """Blocks until the attempt is recorded. Returns None if the job was no longer queued."""
        try:
            if not self._attempt.start(self._spawn):
                return None
        except _CannotStart as failure:
            self._lease.release()
            console.say(str(failure.ending.note))
            return self._attempt.conclude(failure.ending)
        began = time.monotonic()
        try:
            code = self._wait()
        finally:
            self._attempt.close()
        return self._conclude(code, time.monotonic() - began)

    def _spawn(self) -> int:
        # With these, the lease and the job's state outlive us if we are killed.
        keep_open = self._lease.descriptors
        if token := self._recorder.token:
            os.environ[JOB_VARIABLE] = token.path
            keep_open.append(token.descriptor.fd)
        os.environ.pop(JOB_ID_VARIABLE, None)  # It may be that of a job which has started us.
        if key := self._recorder.key:
            os.environ[JOB_ID_VARIABLE] = str(key.id)
        try:
            self._child = self._launcher.spawn(keep_open)
        except (OSError, ValueError) as error:
            name = getattr(error, "filename", None) or self._spec.argv[0]
            raise _CannotStart(name, error) from error
        self._lease.hand_to(self._child.pid)
        return self._child.pid

    def _wait(self) -> int:
        attempt = self._attempt
        while (code := self._child.wait(attempt.timeout)) is None:
            attempt.poll()
            self._heed_launcher()
            if attempt.is_overdue:
                attempt.close()
        self._heed_launcher()  # At a shutdown, the command gets its signal when the launcher does.
        attempt.wait_for_the_rest()
        return code

    def _heed_launcher(self) -> None:
        latest_signal = max(self._launcher.signals.values(), default=0.0)
        if latest_signal != self._heeded_signal:
            self._heeded_signal = latest_signal
            self._attempt.expect_signal()
        if reason := self._launcher.reason_to_stop():
            self._attempt.stop(*reason)

    def _conclude(self, code: int, seconds: float) -> Conclusion:
        lease, token = self._lease, self._recorder.token
        reports = Reports(token.path if token else None)
        lease.add_reported_peaks(reports)
        ending = self._attempt.ending(code or reports.pipeline_failure())
        output = self._stderr.read() if ending.code else Output()
        ending = self._examine(ending, reports, output)

        sample = lease.memory_sample(ending, reports)
        if sample and self._spec.request.auto:
            memory_samples.save_now(sample)
            sample = None
        if ending.budget_to_exceed:  # What it has left running must not meet its next attempt.
            end_all([ProcessTree(None, token=self._recorder.token_name)])
        lease.end_with_process()

        # From here on nobody is kept waiting for the room.
        how = describe_code(ending.code) if ending.code else "finished"
        when = f"{time.strftime('%Y-%m-%d %H:%M:%S')}, after {show_duration(seconds)}"
        use = lease.describe_use(failed=bool(ending.code), out_of_memory=ending.out_of_memory)
        console.say(f"the command {how} at {when}; {use}")
        if ending.code and not (ending.stop or ending.note or ending.out_of_memory):
            ending = ending._replace(cause=reports.cause(output))
        return self._attempt.conclude(ending, sample)

    def _examine(self, ending: Ending, reports: Reports, output: Output) -> Ending:
        """Adds what the launcher's signals, the reports and the output show."""
        signals = self._launcher.signals
        # A program that goes on for long after Ctrl-C, as a debugger does, was not ended by it.
        if signal.SIGINT in signals and time.monotonic() - signals[signal.SIGINT] < JUST_BEFORE:
            ending = ending._replace(stop=ending.stop or Stop.CTRL_C)
        if ending.stop or not (ending.code or reports.uncaught_error()):
            return ending
        ending = ending._replace(error=reports.error_line(output))

        is_own = self._lease.ran_out_of_memory
        if signals or not reports.ran_out_of_memory(ending.code or 0, output, is_own):
            return ending
        if self._recorder.cancel_requested_at():
            return ending
        budget = self._lease.budget_to_exceed
        if not (ending.code and budget and self._launcher.can_repeat()):
            budget = None
        return ending._replace(out_of_memory=True, budget_to_exceed=budget)


class _CannotStart(Exception):
    def __init__(self, name: str, error: Exception) -> None:
        code = NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
        self.ending = Ending(code, Stop.FAULT, f"{name}: {getattr(error, 'strerror', error)}.")
