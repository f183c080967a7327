"""This process's own sessions in the history. Nothing here runs before or during a grant."""

import sys
import time

from .._boot._gpusession_reports import describe_error
from .._core.lifecycle import Ending, Kind, Stop, error_line
from .._core.out_of_memory import last_error
from .._core.text import LONGEST_LABEL
from .._os import exit_code
from .._os.files import current_folder
from .._store import memory_samples
from .._store.jobs import LeaseFigures
from .._store.recorder import Recorder, tolerated, write_together
from .._store.transitions import NewJob
from ..errors import AcquireTimeoutError
from .caller import program_name
from .endings import ending_of, figures_of, memory_sample, ran_out_of_memory
from .error_note import likely_cause
from .grant import Grant
from .lease import HeldLease
from .notice import ipython

#: A loop may make sessions faster than a disk takes them. Beyond this many in a second, they are
#: written together.
_BURST = 20
#: A script has ended by a `SystemExit` that `ExitWatch` did not see, as in `sys.exit(main())`.
_UNKNOWN = Ending()


class SessionLog:
    def __init__(self) -> None:
        #: The live session, once it has lasted long enough to be recorded before its end.
        self._grant: Grant | None = None
        self._recorder: Recorder | None = None
        self._is_parked = False
        self._saved: LeaseFigures | None = None
        self._saved_at = 0.0
        #: The latest session that has ended. Ctrl-C can make a release repeat its steps.
        self._ended: int | None = None
        self._unwritten: list[Recorder] = []
        self._recent_writes: list[float] = []

    def keep_up(self, grant: Grant, lease: HeldLease) -> None:
        """Records a live session. It is called once a second."""
        figures, now = figures_of(lease), time.monotonic()
        if self._recorder is None or grant is not self._grant:
            self._grant, self._is_parked = grant, False
            self._recorder = _new_recorder(grant.asked_at, lease.holder.label)
            self._recorder.start_attempt(figures, lease.holder.pid, at=lease.record.since)
            self._saved, self._saved_at = figures, now
        recorder, is_parked = self._recorder, lease.record.parked is not None
        if is_parked and not self._is_parked:
            recorder.park(note=None)
        elif self._is_parked and not is_parked:
            recorder.unpark()
        elif figures != self._saved and now - self._saved_at > 10:
            recorder.note_figures(figures)
            self._saved, self._saved_at = figures, now
        self._is_parked = is_parked
        recorder.touch()

    def ended(self, grant: Grant, lease: HeldLease, error: BaseException | None) -> None:
        """Records the end of a session, which *error* has caused if it is not None."""
        if self._ended != hash((id(grant), grant.asked_at)):
            figures, ending = figures_of(lease), _ending(grant, lease, error)
            if ending == _UNKNOWN and self._leave_to_the_exit(grant, lease):
                return
            recorder = self._recorder if grant is self._grant else None
            if recorder is None:
                recorder = _new_recorder(grant.asked_at, lease.holder.label)
                recorder.start_attempt_later(figures, at=lease.record.since)
            recorder.conclude_later(ending, figures, memory_sample(grant, ending))
            self._ended = hash((id(grant), grant.asked_at))
            self._unwritten.append(recorder)
        is_urgent = grant is self._grant or grant.claim.request.auto
        self._grant = self._recorder = None
        self._write(is_urgent=is_urgent)

    def gave_up(self, asked_at: float, label: str | None, error: BaseException) -> None:
        """Records a wait that a time-out or Ctrl-C has ended."""
        ending = Ending(stop=Stop.CTRL_C)
        if isinstance(error, AcquireTimeoutError):
            ending = Ending(stop=Stop.WAIT_TIMEOUT, note=error.problem)
        recorder = _new_recorder(asked_at, label or program_name()[:LONGEST_LABEL])
        recorder.conclude_later(ending)
        self._unwritten.append(recorder)
        self._write(is_urgent=False)

    def flush(self) -> None:
        write_together(self._unwritten)
        self._unwritten = []

    def _leave_to_the_exit(self, grant: Grant, lease: HeldLease) -> bool:
        """Leaves the job running, and its exit code in its token, where `notice_lost` finds it."""
        if not exit_code.can_be_written():
            return False
        self.keep_up(grant, lease)
        recorder = self._recorder
        if not (recorder and recorder.key and recorder.token):
            return False
        recorder.note_figures(figures_of(lease))
        if sample := memory_sample(grant, _UNKNOWN):
            memory_samples.save_now(sample)
        exit_code.write_at_exit(recorder.token.descriptor.fd)
        return True

    def _write(self, *, is_urgent: bool) -> None:
        now = time.monotonic()
        self._recent_writes = [when for when in self._recent_writes if now - when < 1]
        if is_urgent or len(self._recent_writes) < _BURST:
            self._recent_writes.append(now)
            self.flush()


def _new_recorder(asked_at: float, label: str | None) -> Recorder:
    return Recorder(NewJob(Kind.SESSION, asked_at, label, program_name(), current_folder()))


def _ending(grant: Grant, lease: HeldLease, error: BaseException | None) -> Ending:
    if error is None and grant.is_ended_by_exit and ipython() is None:
        return _ending_at_exit(grant)
    ending = ending_of(error, grant)
    if error is None and ipython() is not None:
        # A notebook goes on after an error. Its session has not failed, but the next needs more.
        latest = getattr(sys, "last_value", None)
        if latest and id(latest) != grant.earlier_error:
            return ending._replace(out_of_memory=ran_out_of_memory(describe_error(latest), grant))
    if isinstance(error, Exception):
        with tolerated():
            cause = likely_cause(error, lease)
            return ending._replace(cause=cause.cause if cause else None)
    return ending


def _ending_at_exit(grant: Grant) -> Ending:
    """Returns the ending of a script that is exiting, and has no uncaught exception."""
    watch = grant.exit_watch
    if watch is None:
        return _UNKNOWN
    if watch.has_run_to_its_end():
        return Ending(0)
    exit = watch.last_exit()
    ending = ending_of(exit, grant) if exit else _UNKNOWN
    if watch.stderr and ending.code != 0:
        # Hydra and many scripts catch an error only to print it and exit.
        printed = last_error(watch.stderr.recent_text())
        if ran_out_of_memory(printed, grant):
            return ending._replace(error=error_line(printed), out_of_memory=True)
    return ending
