"""A command under a lease, from its claim to its record. `run` and `submit` both come here."""

import math
import os
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from .._caps import console
from .._claim.caller import Caller
from .._claim.lessons import lesson_of
from .._claim.process import PROCESS
from .._core.sizes import show
from .._core.sizing import Outcome
from .._history.folder import JOB_VARIABLE, take_reports
from .._history.record import Record, exit_fields, process_fields
from .._session import open_session
from ..errors import GpuSessionError, InvalidRequestError
from . import command_checks
from .aftermath import Aftermath, size_of, was_written_lately, written_to
from .child import Child, ending
from .family import GRACE, Family, end_all
from .giving_way import GivingWay
from .spec import CANNOT_RUN, FAILURE, NOT_FOUND, TIMED_OUT, Spec
from .summary import last_line


class Watch:
    """It is made by waiting for the lease."""

    def __init__(self, spec: Spec, caller: Caller) -> None:
        if (loses := command_checks.hides_our_path(spec.words)) and not spec.request.mps:
            console.say(
                f"`{loses}` drops PYTHONPATH, so PyTorch and TensorFlow will not be capped."
            )
        self._spec = spec
        request = spec.request._replace(builds=command_checks.builds_of(spec.words))
        self._session = open_session(request, caller)
        assert PROCESS.state.lease is not None
        assert PROCESS.state.grant is not None
        self.lease, self._grant = PROCESS.state.lease, PROCESS.state.grant
        if (
            spec.strict
            and not self._session.simulated
            and (usage := self._session.usage()).current is None
        ):
            self._session.release()
            fix = "Use --mps, or neither." if sys.platform == "linux" else "Leave it out."
            raise InvalidRequestError(f"--strict cannot work: {usage.note}.", fix=fix)
        #: If we have ended the command: the state that this gives it, and why.
        self.verdict: tuple[str, str] | None = None
        #: Whether it has run out of memory, and `--mem auto` has more for it.
        self.deserves_more = False
        #: The signals that we have been sent for it.
        self.signals: Collection[int] = ()

    def see_through(
        self, record: Record, start: Callable[[list[int]], Child], output: int
    ) -> tuple[int, dict[str, Any]]:
        """Gives the exit code, and what to record. *start* gets the descriptors to pass on.

        *output* is the descriptor to which the command writes its errors.
        """
        lease, token = self.lease, record.take_token()
        os.environ.update({JOB_VARIABLE: token.path} if token else {})
        # With these, the lease and the record outlive us if we are killed.
        keep_open = [
            *lease.descriptors,
            *PROCESS.pin.descriptors,
            *([token.descriptor.fd] if token else []),
        ]
        began, began_at, written = time.monotonic(), time.time(), size_of(output)
        try:
            child = start(keep_open)
        except (OSError, ValueError) as error:
            self._session.release()
            console.say(note := f"{self._spec.words[0]}: {getattr(error, 'strerror', error)}.")
            code = NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
            return code, {"state": "failed", "exit": code, "note": note}
        with suppress(GpuSessionError):  # Our own PID serves for as long as we live.
            lease.hand_to(child.pid)
        if record.save(started=began_at, **lease.summary(), **process_fields(child.pid)):
            self.verdict = "cancelled", "It was cancelled as it started."
        request = self._spec.request
        parking = GivingWay(
            lease.machine, lease.record, lease.entry, request, record, child.pid, "the command"
        )
        try:
            code = self._wait(child, record, parking, began)
        finally:
            sent, parking_note = parking.close()
        code = -sent if sent else code
        reports = take_reports(token.path) if token else b""
        code = code or Aftermath(reports).hidden_failure()
        printed = written_to(output, written) if code else b""
        aftermath = Aftermath(reports, printed, output_is_recent=was_written_lately(output))
        lease.meter.reported = aftermath.marks()
        failed = code != 0
        ran_out = not self.verdict and aftermath.ran_out_of_memory(code, self._grant)
        ran_out = ran_out and not self.signals and record.cancelled_at() == math.inf
        outcome: Outcome = "other" if failed or self.verdict or aftermath.has_raised else "done"
        outcome = "out_of_memory" if ran_out else outcome
        record.lesson = lesson_of(self._grant, outcome, aftermath.largest_part())
        if request.auto:
            record.teach_now()
        self.deserves_more = ran_out and failed and self._grant.could_have_more
        if self.deserves_more:  # What it has left running must not meet its next attempt.
            end_all([Family(None, token=record.fields.get("token"))])
        lease.end_with_process()

        how = ending(code) if code else "finished"
        console.say(
            last_line(how, time.monotonic() - began, self._session, self._grant, failed=failed)
        )
        fields = {"state": "failed" if failed else "done", "ended": time.time(), **lease.summary()}
        fields |= {**exit_fields(code), "note": parking_note, "cause": None}
        if self.verdict:
            fields["state"], fields["note"] = self.verdict
            # It did not finish, however politely it left.
            code = TIMED_OUT if fields["state"] == "timeout" else code or FAILURE
            fields |= {"exit": code} if code > 0 else {}
        elif failed and not parking_note:
            fields["cause"] = "own_out_of_memory" if ran_out else aftermath.cause()
        return code, fields

    def make_way(self) -> str:
        """End this attempt for another. Gives the note that says so."""
        note = (
            f"It ran out of memory with {show(self._session.memory or 0)}, so it is queued again."
        )
        console.say(f"{note} It will start from the beginning, with more.")
        self._session.release()
        return note

    def _wait(self, child: Child, record: Record, parking: GivingWay, began: float) -> int:
        lease, spec, saved = self.lease, self._spec, began
        while not self.verdict:
            # A short job must not slip between two samples, and a long one must not pay for many.
            elapsed = time.monotonic() - began - parking.parked_seconds
            pause = min(0.02 + elapsed / 50, parking.pause, max(0.01, spec.max_time - elapsed))
            if (code := child.wait(pause)) is not None:
                return code
            parking.tick()
            with suppress(GpuSessionError):
                if elapsed < 50 and not parking.is_parked:  # After that, the upkeep's is enough.
                    lease.meter.read(lease.record)
                if elapsed < 10 and not parking.is_parked:
                    lease.watchdog.look(lease.record)
            if spec.strict and (breach := lease.meter.overrun or lease.watchdog.strayed):
                self.verdict = "failed", f"{breach} Ending it, as --strict asks."
            elif time.monotonic() - began - parking.parked_seconds >= spec.max_time:
                self.verdict = (
                    "timeout",
                    f"It has run for {spec.options['max_time']}. Ending it, as --max-time asks.",
                )
            elif time.monotonic() > saved + 5:
                saved = time.monotonic()
                record.touch()
                if time.time() > record.cancelled_at() + GRACE + 1:  # `cancel` was interrupted.
                    Family(child.pid, token=record.fields.get("token")).kill()
                if record.fields.get("peak") != lease.summary()["peak"] and not parking.is_parked:
                    record.save(**lease.summary())
        console.say(self.verdict[1])
        parking.close()
        end_all([Family(child.pid, token=record.fields.get("token"))])
        return child.wait(None) or 0
