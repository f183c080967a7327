"""What has become of jobs, in words. The commands print it, and `--notify` gets it as its input."""

from collections import Counter
from collections.abc import Iterable, Sequence

from .._core.choice import count_jobs, name_jobs
from .._core.lifecycle import Kind, State, describe_code
from .._core.text import inert
from .._store.jobs import Job

_MOST_NAMED = 20


def name(job: Job) -> str:
    """Leaves out a label that gpusession has made up, since that adds nothing to the command."""
    command = job.command or ""
    if job.kind is Kind.TASK and job.arguments:
        command = f"{command}({job.arguments})"
    is_chosen = (job.options or {}).get("label") or (job.argv is None and job.label != job.command)
    return inert(f"{job.label}: {command}" if is_chosen else command, None)


def what_happened(job: Job) -> str:
    """Returns a few sentences on a job that has not simply finished."""
    parts = [" ".join(job.note.split())] if job.note else []
    if job.state is State.LOST and not parts:
        parts = ["Its end was not seen: it or its supervisor was killed, or the machine went down."]
    code = -job.signal if job.signal else job.exit
    if job.state is State.FAILED and code and not parts:
        parts = [f"It {describe_code(code)}."]
    if job.parks and job.state is not State.PARKED:
        parts.append(f"It was parked {'once' if job.parks == 1 else f'{job.parks} times'}.")
    if job.cause:
        parts.append(f"Likely cause: {job.cause}.")
    if job.error and job.error not in (job.note, *parts):
        parts.append(f"Its error: {job.error}")
    return inert(" ".join(parts), None)


def count_states(states: Iterable[State]) -> str:
    """Returns text such as ``2 running, 14 done``."""
    counts = Counter(states)
    return ", ".join(f"{counts[state]} {state}" for state in State if counts[state])


def of_batch(members: Sequence[Job]) -> str:
    """Returns the totals of a batch that has ended, and an entry for each job that went wrong."""
    ids = [job.id for job in members]
    title = name_jobs(ids).capitalize()
    if label := (members[0].options or {}).get("label"):
        title += f" ({inert(label)})"
    lines = [f"{title} ended: {count_states(job.state for job in members)}."]
    unsuccessful = [job for job in members if job.state is not State.DONE]
    for job in unsuccessful[:_MOST_NAMED]:
        lines += ["", f"Job {job.id}, {job.state}: {name(job)}"]
        if text := what_happened(job):
            lines.append(f"  {text}")
    if len(unsuccessful) > _MOST_NAMED:
        lines += ["", f"Not listed: {count_jobs(len(unsuccessful) - _MOST_NAMED)}."]
    return "\n".join([*lines, "", f"See `gpusession history --batch {ids[0]}`.", ""])
