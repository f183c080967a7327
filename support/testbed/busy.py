"""A job that works on the GPU in two threads, and counts its steps in a file until told to stop.

python -m testbed.busy FILE MiB [managed] [handler] [claim] [saves] [load=PERCENT]
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

from testbed.standin import MiB, cuda


def poll():
    cuda.context()
    while True:
        cuda.synchronize()
        time.sleep(0.002)


def main(path, mebibytes, *options):
    path = Path(path)
    if "claim" in options:
        import gpusession

        gpusession.acquire("2GiB")
    if "handler" in options:
        signal.signal(signal.SIGTERM, lambda *_: cuda.synchronize())
    if "saves" in options:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("saved"))
    load = next((int(o.removeprefix("load=")) for o in options if o.startswith("load=")), 50)
    cuda.context()
    pointer = cuda.alloc(int(mebibytes) * MiB)
    if "managed" in options:
        cuda.managed(MiB)
    threading.Thread(target=poll, daemon=True).start()
    with open(path, "ab", buffering=0) as steps:
        while not (path.parent / "stop").exists():
            cuda.work(pointer, load)
            steps.write(b".")
            time.sleep(0.01)
    return os.getpid()


if __name__ == "__main__":
    main(*sys.argv[1:])
