"""Which lease each process on a GPU runs under."""

import os
import sys
from collections.abc import Sequence

from .._core.accounting import STRAY
from .._core.model import Lease, Process, Reading
from .._os.native import system


def pids_are_ours(reading: Reading) -> bool:
    """Whether the process list can be believed. Some sandboxes pass for the host, so look at it."""
    if not system.on_host():
        return False
    computing = [p.pid for p in reading.processes if p.kind == "compute"]
    if computing:
        return any(map(_exists, computing))
    return reading.unified or reading.used - sum(p.memory or 0 for p in reading.processes) <= STRAY


def attribute(reading: Reading, leases: Sequence[Lease]) -> Reading:
    """Give each process to the nearest of itself and its ancestors that holds this card."""
    if not reading.processes or not system.on_host():
        return reading
    here = [lease for lease in leases if reading.card.uuid in lease.parts]
    # Of one process's entries the innermost wins: under `run` it also holds their parent.
    parents = {lease.parent for lease in here}
    here.sort(key=lambda lease: (lease.id not in parents, not lease.idle, lease.since))
    holders = {lease.holder.pid: lease for lease in here if lease.holder and lease.holder.on_host}
    return reading._replace(processes=tuple(_assign(p, holders) for p in reading.processes))


def _exists(pid: int) -> bool:
    if sys.platform == "win32":
        return False
    try:
        os.getpgid(pid)  # Unlike /proc, this also answers for other users under hidepid.
    except (OSError, OverflowError) as error:
        return isinstance(error, PermissionError)
    return pid != 0


def _assign(process: Process, holders: dict[int, Lease]) -> Process:
    pid = process.pid
    for depth in range(64):
        lease = holders.get(pid)
        if lease and (depth == 0 or not lease.idle):
            return Process(process.pid, process.memory, process.kind, lease.id)
        name, pid = _name_and_parent(pid)
        if depth == 0 and name.startswith("nvidia-cuda-mps"):
            return process._replace(kind="service")
        if pid == 0 or not holders:
            break
    return process


def _name_and_parent(pid: int) -> tuple[str, int]:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            head, _, tail = file.read(512).rpartition(b")")  # The name may hold brackets too.
        return head.partition(b"(")[2].decode(errors="replace"), int(tail.split()[1])
    except (OSError, IndexError, ValueError):
        return "", 0
