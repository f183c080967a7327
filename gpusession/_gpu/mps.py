"""NVIDIA's Multi-Process Service: finding or starting a daemon, and its hard memory limit."""

import os
import shutil
import stat
import sys
import time
import zlib
from collections.abc import Mapping, Sequence

from .._caps import driver
from .._core.sizes import MiB
from .._os import helper
from .._os.descriptors import Descriptor
from .._os.native import system
from ..errors import IncompatibleError, ReselectionError
from . import mps_supervisor as supervisor

_PRIVATE = "/tmp/gpusession-mps-"
_LEAST_DRIVER = 495  # The first with a memory limit.
_START_TIMEOUT = 20


def check_possible(driver_version: str | None) -> None:
    """Raise if it is clear, before any waiting for room, that MPS cannot be had."""
    if not sys.platform.startswith("linux"):
        raise unusable("NVIDIA makes MPS only for Linux")
    if driver.started():
        raise ReselectionError(
            "mps=True cannot take effect: CUDA has already started in this process, and reads "
            "MPS's limit only once.",
            fix="Call acquire() with the final size before anything touches CUDA.",
        )
    if shutil.which(supervisor.CONTROL) is None:
        raise unusable(f"{supervisor.CONTROL} is not on the PATH. It comes with the Linux driver")
    major = (driver_version or "").partition(".")[0]
    if major.isdigit() and int(major) < _LEAST_DRIVER:
        raise unusable(f"driver {driver_version} would ignore the limit; it needs {_LEAST_DRIVER}")


def server_name(count: int) -> str | None:
    """Name the MPS server, alike for two jobs on a GPU only if they are certain to share it.

    A server belongs to one user. A private daemon is also for one set of GPUs and one ``/tmp``.
    """
    if driver.finds_mps():
        folder = os.stat(driver.mps_pipes())
    elif count == 1:
        folder = os.stat(os.path.dirname(_PRIVATE))
    else:
        return None
    return f"{system.uid()}:{folder.st_dev}:{folder.st_ino}"


class Client:
    """This process's use of a daemon."""

    #: Our share of the lock that keeps a private daemon alive.
    lock: Descriptor | None = None

    def join(self, budgets: Mapping[str, int]) -> dict[str, str]:
        """Find or start a daemon for these GPUs. Gives the settings that make CUDA its client."""
        pipes = driver.mps_pipes()
        # A child stays with its parent's daemon, which has all the GPUs that the child can have.
        if not supervisor.answers(pipes):
            key = zlib.crc32(",".join(sorted(budgets)).encode())
            pipes = f"{_PRIVATE}{system.uid()}-{key:08x}"
        try:
            if pipes.startswith(_PRIVATE):
                self._join_private(pipes, list(budgets))
        except OSError as error:
            raise unusable(f"its folder {pipes} cannot be used ({error.strerror})") from error
        limits = ",".join(f"{uuid}={budget // MiB}M" for uuid, budget in budgets.items())
        return {driver.MPS_PIPES: pipes, driver.MPS_LIMIT: limits}

    def leave(self) -> None:
        if self.lock:
            self.lock.close()

    def _join_private(self, folder: str, uuids: Sequence[str]) -> None:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        found = os.lstat(folder)
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != system.uid() or found.st_mode & 0o022:
            raise unusable(f"{folder} is not a folder that only this user can write to")
        if self.lock is None or self.lock.fd < 0:
            self.lock = Descriptor(supervisor.open_lock, folder, supervisor.CLIENTS)
        deadline, next_start = time.monotonic() + _START_TIMEOUT, 0.0
        while time.monotonic() < deadline:
            # This fails while a supervisor is ending its daemon, and keeps any other from that.
            if not self.lock.is_held():
                if not _has_supervisor(folder):
                    if time.monotonic() >= next_start:  # Of several that start, only one stays.
                        _start_supervisor(folder, uuids)
                        next_start = time.monotonic() + 2
                elif supervisor.answers(folder):
                    return
            time.sleep(0.02)
        raise unusable(f"its daemon did not start; see the logs in {folder}")


def verify(uuids: Sequence[str]) -> None:
    """Raise unless CUDA, as it is now pinned, reaches the GPUs through MPS.

    Where MPS does not answer, CUDA runs without it and without a word.
    """
    pipes = driver.mps_pipes()
    seen, under_mps = driver.ask_a_child(timeout=_START_TIMEOUT) or (None, None)
    if seen != [driver.bare(uuid) for uuid in uuids]:
        raise unusable(
            f"CUDA cannot reach the GPU through the daemon in {pipes}. It may be serving another "
            "user or other GPUs; see its log"
        )
    # Drivers before CUDA 12.3 cannot say, but the child has made the daemon start a server.
    if not (supervisor.ask(pipes, "get_server_list") if under_mps is None else under_mps):
        raise unusable(f"CUDA does not use the daemon in {pipes}, so no limit would be in force")


def _has_supervisor(folder: str) -> bool:
    with Descriptor(supervisor.open_lock, folder, supervisor.SUPERVISOR) as lock:
        return lock.is_held()


def _start_supervisor(folder: str, uuids: Sequence[str]) -> None:
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("CUDA_", "GPUSESSION_"))
    }
    # Its server takes memory on every GPU that it sees, so it sees only ours.
    env |= {
        "CUDA_VISIBLE_DEVICES": ",".join(uuids),
        driver.MPS_PIPES: folder,
        "CUDA_MPS_LOG_DIRECTORY": folder,
    }
    helper.start_detached("_gpu.mps_supervisor", [folder], env=env, only_path=())


def unusable(why: str) -> IncompatibleError:
    return IncompatibleError(f"mps=True cannot be honoured: {why}.", fix="Or leave mps out.")
