"""A job that needs so many GiB, and fails as PyTorch would if its cap is smaller."""

import contextlib
import json
import os
import sys
import time

from testbed.standin import GiB, cuda

MESSAGE = (
    "CUDA out of memory. Tried to allocate {:.2f} GiB. GPU 0 has a total capacity of 80.00 GiB of "
    "which 70.00 GiB is free. {:.2f} GiB allowed; Of the allocated memory 0 bytes is allocated"
)


class OutOfMemoryError(RuntimeError):
    pass


def need(gibibytes, seconds=0.2):
    """Gives the cap that it ran under."""
    cap = json.loads(os.environ["GPUSESSION_CAP"])["limits"][0]
    cuda.context()
    if gibibytes * GiB > cap:
        raise OutOfMemoryError(MESSAGE.format(gibibytes, cap / GiB))
    pointer = cuda.alloc(int(gibibytes * GiB))
    if seconds:
        wait_until_measured()
        time.sleep(seconds)
    cuda.free(pointer)
    return cap


def wait_until_measured():
    """Until this process or a launcher above it has read its memory, which a short job may escape.

    It gives up after 3 s, since some tests have stopped or killed the launcher.
    """
    watchers, pid, deadline = set(), os.getpid(), time.monotonic() + 3
    with contextlib.suppress(OSError):
        while pid:  # psutil is slow to import.
            watchers.add(pid)
            with open(f"/proc/{pid}/stat", "rb") as stat:
                pid = int(stat.read().rpartition(b")")[2].split()[1])
    cuda.take_reader()
    while cuda.take_reader() not in watchers and time.monotonic() < deadline:
        time.sleep(0.005)


if __name__ == "__main__":
    need(float(os.environ.get("NEED") or sys.argv[1]))
