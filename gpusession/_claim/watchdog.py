"""Ways in which a lease's processes can break out of it. Its holder is told of each one once."""

import os
import re

from .._caps import console
from .._caps.caps import PLAN_VARIABLE, Caps
from .._core.model import Lease, Process, Reading
from .._core.placement import IDLE_CONTEXT
from .._core.text import inert
from .._gpu.attribution import attribute
from .._gpu.machine import Machine
from .._os import processes

#: The start of a command line on which Python is told to ignore ``PYTHONPATH`` or ``site``.
_ISOLATED = rb"[^\0]*python[^\0/]*\0(?:-[bBdOPqsuv]+\0|-[WX]\0?[^\0]+\0)*-[bBdOPqsuv]*[IES]"


class Watchdog:
    """Warns of a job that is over its budget, on another GPU, or not capped."""

    def __init__(self, machine: Machine, caps: Caps) -> None:
        self._machine, self._caps = machine, caps
        self._told: set[str] = set()
        #: In words, the first time that a process was seen on a GPU outside the lease.
        self.strayed: str | None = None
        self.strayed_to: int | None = None

    def look(self, lease: Lease, overrun: str | None = None) -> None:
        if overrun:
            self._warn(
                f"{overrun} Jobs beside it may run out of memory. Ask for more, or use `--mps` "
                "(mps=True in Python) for a limit that the driver enforces."
            )
        readings = filter(None, map(self._machine.gpus.read, self._machine.cards))
        found = [(r, p) for r in readings for p in attribute(r, [lease]).processes]
        pids = {p.pid for _, p in found if (p.lease and p.pid != os.getpid()) or p.strayed_from}
        if pids:  # A descendant may hold a lease of its own, which only the ledger knows.
            for reading in self._machine.glance(self._machine.uuids)[0].readings:
                for process in (p for p in reading.processes if p.pid in pids):
                    self._examine(process, reading, lease)

    def _examine(self, process: Process, reading: Reading, lease: Lease) -> None:
        plan = self._caps.plan
        is_another_ranks = plan and reading.card.uuid in plan.uuids
        is_only_a_context = is_another_ranks and (process.memory or 0) <= IDLE_CONTEXT
        if process.strayed_from == lease.id and not (self.strayed or is_only_a_context):
            self.strayed_to = reading.card.index
            self.strayed = (
                f"This job has strayed to GPU {reading.card.index}, which is outside its lease: "
                f"{_name(process.pid)} runs there."
            )
            fix = "Remove the line that sets CUDA_VISIBLE_DEVICES."
            if is_another_ranks:
                fix = "That GPU is another rank's. To have a part of every GPU, give `mem`."
            self._warn(f"{self.strayed} Other jobs there may run out of memory. {fix}")
        if process.lease == lease.id and plan and not plan.hard and _skips_our_hooks(process.pid):
            maps = processes.read(process.pid, "maps")
            for adapter in self._caps.adapters.values():
                if adapter.library and adapter.library.encode() in maps:
                    self._warn(
                        f"{adapter.title} is not held to the budget in {_name(process.pid)}, which "
                        "was started with another PYTHONPATH, or with -I, -E or -S. Add to "
                        "PYTHONPATH instead of replacing it, or use `--mps`.",
                        topic=adapter.name,
                    )

    def _warn(self, text: str, topic: str = "") -> None:
        if (topic or text) not in self._told:
            self._told.add(topic or text)
            console.warn(text)


def _skips_our_hooks(pid: int) -> bool:
    """Whether a process was started in a way that keeps our `sitecustomize` from running."""
    command, given = (processes.read(pid, file) for file in ("cmdline", "environ"))
    # A fork of this process has our hooks, and a fork server's workers are sent them.
    if command == processes.read(os.getpid(), "cmdline") or b".forkserver" in command:
        return False
    env = dict(item.partition(b"=")[::2] for item in given.split(b"\0"))
    if given and not any(env.values()):  # A process that changes its title overwrites all this.
        return False
    hooked = PLAN_VARIABLE.encode() in env and b"_boot" in env.get(b"PYTHONPATH", b"")
    return not hooked or re.match(_ISOLATED, command) is not None


def _name(pid: int) -> str:
    return f"{inert(processes.stat(pid).name)} (pid {pid})"
