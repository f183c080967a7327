"""A job that needs so many GiB, and fails as PyTorch would if its cap is smaller."""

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
    time.sleep(seconds)
    cuda.free(pointer)
    return cap


if __name__ == "__main__":
    need(float(os.environ.get("NEED") or sys.argv[1]))
