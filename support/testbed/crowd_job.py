"""One of a crowd: it waits for the start, claims a quarter of a GPU, and uses all of it."""

import os
import sys
import time

from gpusession import acquire
from testbed.standin import MiB, cuda

print("ready", flush=True)
sys.stdin.read()
with acquire(mem=0.25) as dev:
    cuda.context()
    memory = cuda.alloc(dev.memory - 500 * MiB)
    print("holding", flush=True)
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.1)
    cuda.free(memory)
print("finished", flush=True)
