"""The file in which a runner says which job each of its waiting supervisors stands in line for.

It is not in the database, where it would cost every job another write to the disk.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress

from .folder import StateFolder, open_private
from .queues import Queue


def write(folder: StateFolder, queue: Queue, jobs_by_pid: Mapping[int, int]) -> None:
    """It serves only to be shown, so a failure is ignored."""
    path = queue.file(folder, "line")
    with suppress(OSError):
        with open_private(f"{path}.new", os.O_WRONLY | os.O_TRUNC) as file:
            os.write(file.fd, json.dumps(list(jobs_by_pid.items())).encode())
        os.replace(f"{path}.new", path)


def read(folder: StateFolder, queue: Queue) -> dict[int, int]:
    """Returns the id of each supervisor's job, by the supervisor's PID."""
    if queue.has_runner(folder):
        with suppress(OSError, ValueError), open(queue.file(folder, "line")) as file:
            return dict(json.load(file))
    return {}
