"""This process's own sessions in the history. Nothing here runs before or during a grant."""

import time
from typing import Any

from .._history.record import Record, finish_all, process_fields, tolerated
from .._os.files import current_folder
from .caller import program_name
from .error_note import likely_cause
from .grant import Grant
from .lease import HeldLease
from .lessons import lesson_of, listen, outcome_of
from .notice import ipython

#: A loop may make sessions faster than a disk takes them. Beyond this many in a second, they are
#: written together.
_BURST = 20


class SessionLog:
    def __init__(self) -> None:
        self._grant: Grant | None = None
        self._record: Record | None = None
        self._saved: object = None
        self._saved_at = 0.0
        self._unwritten: list[Record] = []
        self._recent: list[float] = []

    def keep_up(self, grant: Grant, lease: HeldLease) -> None:
        """Called once a second while the session is live."""
        record, now = self._record_of(grant, lease), time.monotonic()
        state = "parked" if lease.record.parked else "running"
        if self._saved is None or state != record.fields["state"]:
            parks = record.fields.get("parks", 0) + (state == "parked")
            record.save(state=state, parks=parks, **process_fields(lease.holder.pid))
        elif self._saved != lease.summary() and now - self._saved_at > 10:
            record.save(state=state, **lease.summary())
        else:
            record.touch()
            return
        self._saved, self._saved_at = lease.summary(), now

    def ended(self, grant: Grant, lease: HeldLease, error: BaseException | None) -> None:
        record, now = self._record_of(grant, lease), time.monotonic()
        if grant.is_ended_by_exit and grant.claim.request.auto:
            error = error or listen().error()
        record.fields |= {"ended": time.time(), **lease.summary(), **_outcome(error, lease)}
        record.lesson = lesson_of(grant, outcome := outcome_of(error, grant))
        if outcome == "out_of_memory" and ipython() is None:
            record.fields |= {"state": "failed", "cause": "own_out_of_memory"}
        if record not in self._unwritten:
            self._unwritten.append(record)
        self._recent = [when for when in self._recent if now - when < 1]
        if record.token or grant.claim.request.auto or len(self._recent) < _BURST:
            self._recent.append(now)
            self.flush()

    def flush(self) -> None:
        if self._unwritten:
            finish_all(self._unwritten)
        self._unwritten, self._grant = [], None

    def _record_of(self, grant: Grant, lease: HeldLease) -> Record:
        if self._record is None or grant is not self._grant:
            self._saved = None
            self._record = Record(
                kind="session",
                command=program_name(),
                folder=current_folder(),
                submitted=grant.asked_at,
                started=lease.record.since,
                attempts=1,
                **lease.summary(),
            )
            self._grant = grant
        return self._record


def _outcome(error: BaseException | None, lease: HeldLease) -> dict[str, Any]:
    if isinstance(error, SystemExit):
        code = error.code or 0
        return {"state": "failed" if code else "done", "exit": code if type(code) is int else 1}
    if isinstance(error, KeyboardInterrupt):
        return {"state": "cancelled"}
    if not isinstance(error, Exception):
        return {"state": "done"}
    cause = None
    with tolerated():
        cause = likely_cause(error, lease)
    return {
        "state": "failed",
        "cause": cause and cause.cause,
        "note": f"It raised {type(error).__name__}.",
    }
