"""Every change to a job, each as one function. `_core.lifecycle` says which moves there are.

They run inside a transaction of `Store.write`. Several processes can change one job, so each
function first reads the job, and does nothing if another process has moved it on.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from .._core import lifecycle
from .._core.lifecycle import ACTIVE, Conclusion, Ending, Finish, Kind, Retry, State, Stop
from . import jobs
from .database import Database
from .jobs import Job, JobKey, LeaseFigures

_LATEST_ATTEMPT = "job = ? AND number = ?"


class NewJob(NamedTuple):
    kind: Kind
    submitted: float
    label: str | None
    #: As its owner wrote it. For a task it is the function, and for a session the program.
    command: str
    folder: str | None
    argv: list[str] | None = None
    options: Mapping[str, Any] | None = None
    batch: int | None = None
    simulated: bool = False
    arguments: str | None = None


def add(db: Database, new: NewJob) -> JobKey:
    """Creates a job, which is QUEUED."""
    fields = new._asdict()
    fields["words"] = fields.pop("argv")
    fields["task_arguments"] = fields.pop("arguments")
    fields |= {"kind": new.kind.value, "state": State.QUEUED.value}
    return JobKey(db.insert("jobs", fields), new.submitted)


def add_retry(db: Database, new: NewJob, retry_of: int) -> JobKey:
    """Creates a job that repeats one which has ended."""
    key = add(db, new)
    db.insert("retries", {"job": key.id, "retry_of": retry_of})
    return key


def edit(db: Database, job: Job, batch: int, options: Mapping[str, Any]) -> None:
    """Moves a job that has not started to another batch. *job* was read in this transaction."""
    assert job.is_editable, job
    _change(db, job, {"batch": batch, "options": options, "note": None})


def start_attempt(
    db: Database, key: JobKey, token: str | None, lease: LeaseFigures, now: float
) -> bool:
    """QUEUED to RUNNING. Returns False if the job was cancelled, or started by another process."""
    job = jobs.get(db, key)
    if job is None or job.state is not State.QUEUED:
        return False
    number = job.attempts + 1
    attempt = {"job": job.id, "number": number, "started": now}
    db.insert("attempts", attempt | _attempt_figures(lease))
    fields = {"attempts": number, "started": now, "token": token, "note": None, "pid": None}
    _move(db, job, State.RUNNING, fields | _job_figures(lease))
    return True


def withdraw_attempt(db: Database, key: JobKey) -> None:
    """RUNNING to QUEUED, for a job that gave its lease back before any of its code had run."""
    job = jobs.get(db, key)
    if job is None or job.state is not State.RUNNING:
        return
    db.execute(f"DELETE FROM attempts WHERE {_LATEST_ATTEMPT}", job.id, job.attempts)
    [(started,)] = db.execute("SELECT MAX(started) FROM attempts WHERE job = ?", job.id)
    _move(db, job, State.QUEUED, {"attempts": job.attempts - 1, "started": started})


def park(db: Database, key: JobKey, note: str | None, now: float) -> None:
    """RUNNING to PARKED."""
    job = jobs.get(db, key)
    if job is None or job.state is not State.RUNNING:
        return
    query = f"UPDATE attempts SET parks = parks + 1, parked_since = ? WHERE {_LATEST_ATTEMPT}"
    db.execute(query, now, job.id, job.attempts)
    _move(db, job, State.PARKED, {"parks": job.parks + 1, "note": note})


def unpark(
    db: Database, key: JobKey, note: str | None, now: float, *, was_refused: bool = False
) -> None:
    """PARKED to RUNNING. A park that the driver refused halfway is not counted."""
    job = jobs.get(db, key)
    if job is None or job.state not in ACTIVE:
        return
    fields = {"note": note, "parking": None}
    if job.state is State.RUNNING:  # Its parking was given up before it got as far as PARKED.
        _change(db, job, fields)
        return
    _add_up_time(db, job, "parked", now)
    parks = job.parks
    if was_refused:
        parks -= 1
        query = f"UPDATE attempts SET parks = parks - 1 WHERE {_LATEST_ATTEMPT}"
        db.execute(query, job.id, job.attempts)
    _move(db, job, State.RUNNING, {**fields, "parks": parks})


def conclude(
    db: Database, key: JobKey, ending: Ending, lease: LeaseFigures | None, now: float
) -> Conclusion:
    """Ends a job's attempt or its wait, and then finishes the job or queues it again.

    The conclusion is drawn inside the transaction, so that no `cancel` can come in between.
    """
    job = jobs.get(db, key)
    if job is None:
        return lifecycle.conclude(ending)
    conclusion = lifecycle.conclude(ending, cancel_requested=bool(job.cancel_asked))
    if job.state is State.LOST and isinstance(conclusion, Retry):
        conclusion = lifecycle.conclude(ending._replace(budget_to_exceed=None))
    new_state = conclusion.state if isinstance(conclusion, Finish) else State.QUEUED
    if not lifecycle.can_move(job.state, new_state):
        return conclusion

    if lease is not None:
        note_figures(db, key, lease)
    if job.state is not State.QUEUED:
        _end_attempt(db, job, ending, conclusion, now)
    fields: dict[str, object] = {"note": conclusion.note, "parking": None, "paused": None}
    if isinstance(conclusion, Retry):
        fields["pid"] = None
    else:
        fields |= {"ended": now, "exit": conclusion.exit, "signal": conclusion.signal}
        fields |= {"error": conclusion.error, "cause": conclusion.cause}
    _move(db, job, new_state, fields)
    return conclusion


def end_wait(db: Database, key: JobKey, ending: Ending, now: float) -> None:
    """QUEUED to CANCELLED or FAILED. It leaves alone a job that has started meanwhile."""
    job = jobs.get(db, key)
    if job is not None and job.state is State.QUEUED:
        conclude(db, key, ending, None, now)


def request_cancel(db: Database, found: Iterable[Job], now: float) -> None:
    """Cancels the queued jobs at once. The others are CANCELLED when their attempts end.

    The jobs were read in this transaction.
    """
    asked = {"cancel_asked": int(now), "waited_for": True}
    cancelled = lifecycle.conclude(Ending(stop=Stop.CANCEL))
    assert isinstance(cancelled, Finish)
    for job in found:
        if job.state is State.QUEUED:
            _move(db, job, cancelled.state, {**asked, "ended": now, "note": cancelled.note})
        elif not job.ended:
            _change(db, job, asked)


def conclude_unwatched(db: Database, seen: Job, ending: Ending, last_seen: float) -> None:
    """Ends a job whose processes were found to be gone, unless it has moved on since *seen*.

    Its launcher may have recorded the end, and only then dropped the token.
    """
    job = jobs.get(db, seen.key)
    if job is not None and (job.state, job.token) == (seen.state, seen.token):
        conclude(db, job.key, ending, None, last_seen)


# The functions below record facts about a job, and leave its state as it is.


def note_process(db: Database, key: JobKey, pid: int, started: float) -> None:
    """Records the process that `cancel` has to end."""
    if job := jobs.get(db, key):
        _change(db, job, {"pid": pid, "pid_started": started})


def note_figures(db: Database, key: JobKey, lease: LeaseFigures) -> None:
    if job := jobs.get(db, key):
        db.update("attempts", _attempt_figures(lease), _LATEST_ATTEMPT, job.id, job.attempts)
        _change(db, job, _job_figures(lease))


def note_checkpoint(db: Database, key: JobKey, parking: Mapping[str, object]) -> None:
    """Records what `resume` needs if the job's launcher dies while the job is locked or parked."""
    if job := jobs.get(db, key):
        _change(db, job, {"parking": parking})


def note_arguments(db: Database, id: int, text: str) -> None:
    db.update("jobs", {"task_arguments": text}, f"id = ? AND {jobs.IS_ACTIVE}", id)


def pause(
    db: Database, key: JobKey, whom: str, processes: Sequence[tuple[int, float | None]], now: float
) -> bool:
    """A paused job is still RUNNING. Returns False if it must not be paused, as it is to end."""
    job = jobs.get(db, key)
    if job is None or job.cancel_asked:
        return job is None
    query = f"UPDATE attempts SET paused_since = COALESCE(paused_since, ?) WHERE {_LATEST_ATTEMPT}"
    db.execute(query, now, job.id, job.attempts)
    _change(db, job, {"paused": processes, "note": f"It is paused for {whom}."})
    return True


def unpause(db: Database, key: JobKey, now: float) -> None:
    job = jobs.get(db, key)
    if job is not None and job.paused:
        _add_up_time(db, job, "paused", now)
        _change(db, job, {"paused": None, "note": None})


def set_note(db: Database, key: JobKey, note: str | None, *, if_in: State) -> None:
    job = jobs.get(db, key)
    if job is not None and job.state is if_in:
        _change(db, job, {"note": note})


def mark_waited_for(db: Database, ids: Iterable[int]) -> None:
    for id in ids:
        db.update("jobs", {"waited_for": True}, "id = ? AND ended IS NOT NULL", id)


def _move(db: Database, job: Job, state: State, fields: Mapping[str, object]) -> None:
    assert lifecycle.can_move(job.state, state), (job.state, state)
    _change(db, job, {"state": state.value, **fields})


def _change(db: Database, job: Job, fields: Mapping[str, object]) -> None:
    db.update("jobs", fields, "id = ?", job.id)


def _end_attempt(
    db: Database, job: Job, ending: Ending, conclusion: Conclusion, now: float
) -> None:
    _add_up_time(db, job, "parked", now)
    _add_up_time(db, job, "paused", now)
    if isinstance(conclusion, Retry):
        outcome, error = "out_of_memory", ending.error
    else:
        outcome, error = conclusion.state.value, conclusion.error
    exit, signal = lifecycle.split_code(ending.code)
    fields = {"ended": now, "outcome": outcome, "exit": exit, "signal": signal, "error": error}
    db.update("attempts", fields, _LATEST_ATTEMPT, job.id, job.attempts)


def _add_up_time(db: Database, job: Job, how: Literal["parked", "paused"], now: float) -> None:
    db.execute(
        f"UPDATE attempts SET {how}_seconds = {how}_seconds + MAX(0, ? - {how}_since), "
        f"{how}_since = NULL WHERE {_LATEST_ATTEMPT} AND {how}_since IS NOT NULL",
        now,
        job.id,
        job.attempts,
    )


def _attempt_figures(lease: LeaseFigures) -> dict[str, object]:
    return {"uuids": lease.uuids, "budget": lease.budget, "peak": lease.peak, "load": lease.load}


def _job_figures(lease: LeaseFigures) -> dict[str, object]:
    """The job's row repeats the figures of its latest attempt, where every release reads them."""
    return {
        "label": lease.label,
        "gpus": lease.gpus,
        "memory": lease.budget,
        "peak": lease.peak,
        "simulated": lease.simulated,
        "load": lease.load,
    }
