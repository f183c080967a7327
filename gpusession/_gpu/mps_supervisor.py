"""A detached process that runs a private MPS daemon for as long as it has clients.

Clients hold a shared lock on a file, which the kernel drops however they end. Earlier releases run
this file as a script, so it imports nothing of gpusession's.
"""

import os
import subprocess
import sys
import time

CONTROL = "nvidia-cuda-mps-control"
CLIENTS = "gpusession-clients"
SUPERVISOR = "gpusession-steward"  # Other releases lock these two files as well.


def ask(pipes: str, command: str) -> str | None:
    """Returns the daemon's answer, or None if there is no daemon."""
    if not os.path.exists(os.path.join(pipes, "control")):
        return None
    env = {**os.environ, "CUDA_MPS_PIPE_DIRECTORY": pipes}
    try:
        done = subprocess.run(
            [CONTROL], input=f"{command}\n", env=env, capture_output=True, text=True, timeout=10
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def answers(pipes: str) -> bool:
    return ask(pipes, "get_server_list") is not None


def open_lock(folder: str, name: str) -> int:
    if sys.platform == "win32":
        raise OSError("there is no MPS on Windows")
    # Sticky, so that systemd does not age it out of /tmp.
    return os.open(os.path.join(folder, name), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o1600)


def _take(fd: int) -> bool:
    if sys.platform == "win32":
        raise OSError("there is no MPS on Windows")
    import fcntl  # Windows imports this module too, in order to refuse MPS.

    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def serve(folder: str) -> None:
    own_lock = open_lock(folder, SUPERVISOR)
    for _ in range(10):  # A client may be testing the lock just now.
        if _take(own_lock):
            break
        time.sleep(0.01)
    else:
        return
    # One that answers has lost its supervisor, and is adopted.
    daemon = None if answers(folder) else subprocess.Popen([CONTROL, "-f"])
    while answers(folder) if daemon is None else daemon.poll() is None:
        time.sleep(0.2)
        clients = open_lock(folder, CLIENTS)
        # A client's child holds no lock, but the daemon lists it.
        if _take(clients) and not any(word.isdigit() for word in (ask(folder, "ps") or "").split()):
            ask(folder, "quit")
            if daemon is not None:
                try:
                    daemon.wait(10)
                except subprocess.TimeoutExpired:
                    daemon.kill()
            os.close(own_lock)  # First, so that the next client starts a new supervisor.
            return
        os.close(clients)


if sys.platform != "win32" and __name__ == "__main__" and os.fork() == 0:
    serve(sys.argv[1])
