"""NVIDIA's Multi-Process Service: finding or starting a daemon, and its hard memory limit."""

from __future__ import annotations

import os
import shutil
import stat
import subprocess
import sys
import time
import zlib
from collections.abc import Mapping, Sequence

from .._core.model import Card
from .._core.sizes import MiB
from ..errors import IncompatibleError, ReselectionError
from . import driver, locks, mps_steward
from .environment import MPS_PIPES as PIPES
from .environment import mps_pipes
from .locks import Descriptor
from .native import system

LIMIT = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
EXISTS = sys.platform == "linux"
_PRIVATE = "/tmp/gpusession-mps-"
_LEAST_DRIVER = 495  # The first with a memory limit.
_PATIENCE = 20

#: Our share of the lock that keeps a private daemon alive.
_membership: Descriptor | None = None


def check_possible(cards: Sequence[Card], driver_version: str | None) -> None:
    """What can be known before waiting for room."""
    if not EXISTS:
        raise _unusable("NVIDIA makes MPS only for Linux")
    if driver.started():
        raise ReselectionError(
            "mps=True cannot take effect: CUDA has already started in this process, and reads "
            "MPS's limit only once.",
            fix="Call acquire() with the final size before anything touches CUDA.",
        )
    if shutil.which(mps_steward.CONTROL) is None:
        raise _unusable(f"{mps_steward.CONTROL} is not on the PATH. It comes with the Linux driver")
    major = (driver_version or "").partition(".")[0]
    if major.isdigit() and int(major) < _LEAST_DRIVER:
        raise _unusable(f"driver {driver_version} would ignore the limit; it needs {_LEAST_DRIVER}")
    if all(card.capability and card.capability < (7, 0) for card in cards):
        raise _unusable("its memory limit needs a GPU of compute capability 7.0 or later")


def join(budgets: Mapping[str, int]) -> dict[str, str]:
    """Find or start a daemon for these GPUs. Gives the settings that make CUDA its client."""
    pipes = mps_pipes()
    if pipes.startswith(_PRIVATE) or mps_steward.ask(pipes, "get_server_list") is None:
        # A child stays with its parent's daemon, which has all the GPUs that the child can have.
        inherited = (
            pipes.startswith(_PRIVATE) and mps_steward.ask(pipes, "get_server_list") is not None
        )
        key = zlib.crc32(",".join(sorted(budgets)).encode())
        pipes = pipes if inherited else f"{_PRIVATE}{system.uid()}-{key:08x}"
        try:
            _attend(pipes, list(budgets))
        except OSError as error:
            raise _unusable(f"its folder {pipes} cannot be used ({error.strerror})") from error
    limits = ",".join(f"{uuid}={budget // MiB}M" for uuid, budget in budgets.items())
    return {PIPES: pipes, LIMIT: limits}


def verify(uuids: Sequence[str]) -> None:
    """After the pin. Where MPS does not answer, CUDA runs without it and without a word."""
    pipes = os.environ[PIPES]
    found = driver.ask_a_child(timeout=_PATIENCE)
    if found is None or found.uuids != [driver.bare(uuid) for uuid in uuids]:
        raise _unusable(
            f"CUDA cannot reach the GPU through the daemon in {pipes}. It may be serving another "
            "user or other GPUs; see its log"
        )
    # Drivers before CUDA 12.3 cannot say, but the child has made the daemon start a server.
    if not (mps_steward.ask(pipes, "get_server_list") if found.mps is None else found.mps):
        raise _unusable(f"CUDA does not use the daemon in {pipes}, so no limit would be in force")


def descriptors() -> list[int]:
    return [_membership.fd] if _membership and _membership.fd >= 0 else []


def leave() -> None:
    global _membership
    if _membership:
        _membership.close()
    _membership = None


def _attend(folder: str, uuids: Sequence[str]) -> None:
    global _membership
    os.makedirs(folder, mode=0o700, exist_ok=True)
    found = os.lstat(folder)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != system.uid() or found.st_mode & 0o022:
        raise _unusable(f"{folder} is not a folder that only this user can write to")
    if not descriptors():
        _membership = Descriptor(lambda: mps_steward.open_lock(folder, mps_steward.CLIENTS))
    assert _membership is not None
    deadline, next_start = time.monotonic() + _PATIENCE, 0.0
    while time.monotonic() < deadline:
        # This fails while a steward is shutting its daemon down, and keeps any other from that.
        if not locks.is_held(_membership.fd):
            if not _has_steward(folder):
                if time.monotonic() >= next_start:  # Of several that start, all but one give up.
                    _start_steward(folder, uuids)
                    next_start = time.monotonic() + 2
            elif mps_steward.ask(folder, "get_server_list") is not None:
                return
        time.sleep(0.02)
    raise _unusable(f"its daemon did not start; see the logs in {folder}")


def _has_steward(folder: str) -> bool:
    fd = mps_steward.open_lock(folder, mps_steward.STEWARD)
    try:
        return locks.is_held(fd)
    finally:
        os.close(fd)


def _start_steward(folder: str, uuids: Sequence[str]) -> None:
    env = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
    # Its server takes memory on every GPU that it sees, so it sees only ours.
    env |= {
        "CUDA_VISIBLE_DEVICES": ",".join(uuids),
        PIPES: folder,
        "CUDA_MPS_LOG_DIRECTORY": folder,
    }
    null = subprocess.DEVNULL
    command = [sys.executable, "-I", "-S", mps_steward.__file__, folder]
    subprocess.run(
        command, env=env, cwd="/", stdin=null, stdout=null, stderr=null, start_new_session=True
    )


def _unusable(why: str) -> IncompatibleError:
    return IncompatibleError(f"mps=True cannot be honoured: {why}.", fix="Or leave mps out.")
