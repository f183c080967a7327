"""A stand-in for ``nvidia-cuda-mps-control``: its life cycle, without any sharing of a GPU.

The daemon is alive while it locks ``control_lock``. Each start is noted in ``starts``.
"""

import fcntl
import os
import socket
import sys
import time
from pathlib import Path

pipes = Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
running = pipes / "nvidia-cuda-mps-control.pid"

with open(pipes / "control_lock", "a") as control:
    if sys.argv[1:] == ["-f"]:
        with open(pipes / "starts", "a") as starts:
            print(os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"), file=starts)
        fcntl.flock(control, fcntl.LOCK_EX)
        (pipes / "control").unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(str(pipes / "control"))
        listener.listen()
        running.write_text(str(os.getpid()))
        while running.exists():
            time.sleep(0.02)
        sys.exit()
    try:
        fcntl.flock(control, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        if sys.stdin.readline().strip() == "quit":
            running.unlink()
            fcntl.flock(control, fcntl.LOCK_SH)
    else:
        sys.exit("Cannot find MPS control daemon process")
