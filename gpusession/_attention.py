"""What needs a person, and the command that mends it. `status`, `history` and `wait` say it."""

import time

from ._core.choice import count_jobs, show_ids
from ._core.lifecycle import Kind, State
from ._core.text import inert
from ._parking import orders, orphans
from ._parking.orders import Order
from ._store import jobs, lost, notifications, queues
from ._store.database import Store
from ._store.queues import Queue

_NEWS_SECONDS = 86400


def notices(store: Store) -> list[str]:
    stalls = [describe_stall(queue, count) for queue, count in queues.stalled(store).items()]
    if not stalls and notifications.unattended(store):
        stalls = ["Your queue has stalled before its --notify command. `gpusession wait` runs it."]
    return [*stalls, *about_jobs(store), *about_notifications(store)]


def about_notifications(store: Store) -> list[str]:
    """Names the `--notify` commands that have lately failed."""
    failed = store.read(lambda db: notifications.failed_since(db, time.time() - _NEWS_SECONDS))
    return [
        f"The --notify command of job {id}'s batch has failed. {inert(error, None)}"
        for id, error in failed
    ]


def about_jobs(store: Store) -> list[str]:
    """Names the jobs that will not go on by themselves."""
    orphans.unpause(store)  # That takes milliseconds, so it needs nobody.
    found, folder = [], store.folder
    for job in store.read(jobs.with_a_checkpoint):
        token, resume = job.token or "", f"`gpusession resume {job.id}`"
        if not orders.has_someone_in_charge(folder, token):
            # A task dies with its launcher.
            if job.kind is not Kind.TASK and lost.is_alive(folder, job):
                found.append(
                    f"Job {job.id} is parked, and its launcher has died. {resume} brings it back."
                )
        elif job.state is State.PARKED and orders.read(folder, token) is Order.PARK:
            found.append(f"Job {job.id} stays parked until {resume}.")
    if held := store.read(jobs.held_ids):
        release = f"`gpusession edit {show_ids(held, most=None)} --release`"
        found.append(f"{count_jobs(len(held))} will not start until {release}.")
    blocked = store.read(jobs.unable_to_start)
    if blocked:  # One fault of the machine holds up every batch alike.
        why = " ".join((blocked[0].note or "").removeprefix(jobs.CANNOT_START).split())
        found.append(f"Job {blocked[0].id} cannot start yet. {inert(why, None)}")
    return found


def describe_stall(queue: Queue, count: int) -> str:
    queued = "1 queued job" if count == 1 else f"{count} queued jobs"
    if queue.allocation:
        return (
            f"The queue of {queue.allocation} has stalled with {queued}. Inside it, "
            "`gpusession wait` starts them. If it has ended, use `submit --again` and `cancel`."
        )
    return f"Your queue has stalled with {queued}. `gpusession wait` starts it again."
