"""What workers run. They import it by name, as `spawn` requires."""

import os
import time

from gpusession import acquire, status
from testbed.standin import MiB, cuda


def fill_a_quarter(_):
    with acquire(0.25) as dev:
        cuda.context()
        block = cuda.alloc(dev.memory - 500 * MiB)
        time.sleep(0.3)
        leases = status().gpus[dev.index].leases
        cuda.free(block)
    return dev.index, len(leases), len(leases[0].parts)


def pin(_=None):
    return os.environ.get("CUDA_VISIBLE_DEVICES")


def keep(_):
    acquire(0.6)
    time.sleep(600)
