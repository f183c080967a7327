"""An executor's tasks in the history, and the count of those that have yet to start."""

import os
import time
from contextlib import suppress

from .._core import accounting
from .._explain import explain
from .._gpu.machine import Machine
from .._history.folder import StateFolder, Token
from .._history.record import Record, exit_fields, process_fields, tolerated
from .messages import Ready
from .task import Task


class TaskLog:
    def __init__(self) -> None:
        self._records: dict[Task, Record] = {}
        self._token: Token | None = None
        self._unstarted = 0
        self._sampled = 0.0

    def started(self, task: Task, ready: Ready, pid: int) -> None:
        record = self._records[task] = Record(
            kind="task",
            command=task.name,
            folder=task.surroundings.folder,
            submitted=task.submitted,
            started=time.time(),
            attempts=1,
        )
        record.save(**ready.summary, **process_fields(pid))

    def ended(self, task: Task, state: str | None) -> None:
        """*state* is None if the worker's own answer decides it."""
        record, worker = self._records.pop(task, None), task.worker
        if record is None or worker is None:
            return
        fields = {**task.summary}
        peaks = [
            peak for peak in (record.fields.get("peak"), fields.get("peak")) if peak is not None
        ]
        fields["peak"] = max(peaks, default=None)
        if worker.has_returned:
            fields |= exit_fields(0)
        elif text := worker.traceback:
            causes, last = explain(text), text.strip().splitlines()[-1]
            fields |= {**exit_fields(1), "cause": causes[0].cause if causes else None}
            fields["note"] = f"It raised {last.partition(':')[0][:80]}."
        else:
            fields |= exit_fields(worker.child.wait(0) or 0)
        record.finish(state or ("done" if worker.has_returned else "failed"), **fields)

    def keep_up(self, unstarted: int) -> None:
        """A worker that crashes takes its own figures with it, so its use is sampled here too."""
        with tolerated():
            self._publish(unstarted)
        if self._records and time.monotonic() > self._sampled + 0.9:
            self._sampled = time.monotonic()
            with suppress(Exception):
                self._sample()

    def _sample(self) -> None:
        machine = Machine()
        snapshot, _ = machine.glance(machine.uuids)
        by_pid = {record.fields.get("pid"): record for record in self._records.values()}
        for lease in () if machine.simulated else snapshot.leases:
            if record := by_pid.get(lease.holder and lease.holder.pid):
                seen = [*accounting.use_of(snapshot, lease).values(), record.fields.get("peak")]
                record.fields["peak"] = max((n for n in seen if n is not None), default=None)
                record.touch()

    def _publish(self, unstarted: int) -> None:
        if unstarted == self._unstarted:
            return
        self._unstarted = unstarted
        if unstarted:
            self._token = self._token or Token(StateFolder(), "sweep")
            os.lseek(self._token.descriptor.fd, 0, os.SEEK_SET)
            os.write(self._token.descriptor.fd, b"%-20d" % unstarted)
        elif self._token:
            self._token.close()
            self._token = None
