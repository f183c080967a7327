"""Which lease each process on a GPU runs under."""

from collections.abc import Sequence

from .._core.accounting import STRAY
from .._core.model import Lease, Process, Reading
from .._os import processes
from .._os.native import system


def pids_are_ours(reading: Reading) -> bool:
    """Whether the process list can be believed.

    Some sandboxes pass for the host, so the list itself has to look right too.
    """
    if not system.on_host():
        return False
    computing = [p.pid for p in reading.processes if p.kind == "compute"]
    if computing:
        return any(map(system.exists, computing))
    return reading.unified or reading.used - sum(p.memory or 0 for p in reading.processes) <= STRAY


def attribute(reading: Reading, leases: Sequence[Lease]) -> Reading:
    """Give each process to the nearest of itself and its ancestors that holds this card."""
    if not reading.processes or not system.on_host():
        return reading
    # Of one process's entries the innermost wins: under `run` it also holds their parent.
    parents = {lease.parent for lease in leases}
    ranked = sorted(leases, key=lambda e: (e.id not in parents, not e.released, e.since))
    here: dict[int, Lease] = {}
    elsewhere: dict[int, Lease] = {}
    for lease in ranked:
        if lease.holder and lease.holder.on_host:
            (here if reading.card.uuid in lease.parts else elsewhere)[lease.holder.pid] = lease
    return reading._replace(processes=tuple(_assign(p, here, elsewhere) for p in reading.processes))


def _assign(process: Process, here: dict[int, Lease], elsewhere: dict[int, Lease]) -> Process:
    pid, may_stray = process.pid, process.kind == "compute"
    for depth in range(64):
        lease = here.get(pid)
        if lease and (depth == 0 or not lease.released):
            return Process(process.pid, process.memory, process.kind, lease.id)
        found = processes.stat(pid)
        if depth == 0 and found.name.startswith("nvidia-cuda-mps"):
            return process._replace(kind="service")
        # One that is exiting has lost its own lease, and would seem to belong to its parent's.
        may_stray &= not found.gone
        if may_stray and pid in elsewhere and not elsewhere[pid].released:
            process, may_stray = process._replace(strayed_from=elsewhere[pid].id), False
        pid = found.parent
        if pid == 0 or not (here or elsewhere):
            break
    return process
