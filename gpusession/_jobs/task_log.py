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

    def token(self, task: Task) -> Token | None:
        fields = {"command": task.name, "folder": task.surroundings.folder}
        new = Record(kind="task", submitted=task.submitted, **fields)
        return self._records.setdefault(task, new).take_token()

    def record(self, task: Task) -> Record:
        return self._records[task]

    def started(self, task: Task, ready: Ready, pid: int) -> bool:
        """True if its owner has asked to cancel it meanwhile."""
        fields = {"started": time.time(), "attempts": task.attempts, "note": None}
        return self._records[task].save(**fields, **ready.summary, **process_fields(pid))

    def queued_again(self, task: Task, note: str) -> None:
        self._records[task].save(note=note, pid=None, **task.summary)

    def ended(self, task: Task, state: str | None, note: str | None = None) -> None:
        """*state* is None if the worker's own answer decides it."""
        record, worker = self._records.pop(task, None), task.worker
        if record is None:
            return
        # Without an answer, the peak is the one that has been sampled here.
        fields = {"note": None, **task.summary}
        if worker is None:  # It was waiting for another attempt.
            state, fields["cause"] = "failed", "own_out_of_memory"
        elif worker.has_returned:
            state, fields = state or "done", fields | exit_fields(0)
        elif worker.raised:
            causes = [cause.cause for cause in explain(worker.traceback)]
            causes = ["own_out_of_memory"] * worker.raised.ran_out_of_memory + causes
            fields |= {**exit_fields(1), "cause": next(iter(causes), None)}
            fields["note"] = f"It raised {worker.raised.kind[:80]}."
        elif (code := worker.child.wait(0)) is not None:
            fields |= exit_fields(code)
        fields |= {"note": note} if note else {}
        record.finish(state or "failed", **fields)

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
