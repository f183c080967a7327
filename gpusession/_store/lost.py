"""Noticing jobs whose processes have gone without recording their end."""

from contextlib import suppress

from .._core.lifecycle import Ending, Finish, Kind, Stop, conclude
from . import jobs, transitions
from .database import Database, Store
from .folder import StateFolder, StoreError
from .jobs import Job


def notice_lost(store: Store) -> dict[int, Job]:
    """Ends such jobs in the store.

    If the store cannot be written just now, it returns them by id as they would have been recorded.
    """
    folder = store.folder
    with folder.errors():
        gone = [job for job in store.read(jobs.with_a_launcher) if not is_alive(folder, job)]
    if not gone:
        return {}
    ended = {job.id: max(folder.last_seen(job.token), job.started or 0) for job in gone}
    endings = {job.id: _ending(folder, job) for job in gone}

    def mark(db: Database) -> None:
        for job in gone:
            transitions.conclude_unwatched(db, job, endings[job.id], ended[job.id])

    with suppress(StoreError):
        store.write(mark)
        return {}
    unrecorded = {}
    for job in gone:
        finish = conclude(endings[job.id], cancel_requested=bool(job.cancel_asked))
        assert isinstance(finish, Finish)
        unrecorded[job.id] = job._replace(state=finish.state, ended=ended[job.id])
    return unrecorded


def _ending(folder: StateFolder, job: Job) -> Ending:
    code = folder.exit_code(job.token) if job.kind is Kind.SESSION else None
    return Ending(stop=Stop.LAUNCHER_GONE) if code is None else Ending(code)


def is_alive(folder: StateFolder, job: Job) -> bool:
    """Returns whether the job's launcher, or any of its own processes, is known to be alive."""
    if folder.is_alive(job.token):
        return True
    if job.kind not in (Kind.RUN, Kind.SUBMIT) or job.pid is None:
        return False
    # A command that has closed the descriptors that it inherited no longer holds its token.
    from .._os.process_tree import ProcessTree

    return not ProcessTree(job.pid, job.pid_started).is_gone()
