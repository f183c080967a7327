"""Whether a lease's processes do any work on the GPU, and what its holder hears if they do not."""

import os
import time
from collections.abc import Callable

from .._caps import console
from .._core import accounting, queue
from .._core.durations import parse_duration, show_duration
from .._core.model import Lease
from .._core.sizes import show
from .._gpu.attribution import attribute
from .._gpu.machine import Machine
from .._os import processes
from .notice import ipython

IDLE_VARIABLE = "GPUSESSION_IDLE"
_DEFAULT_IDLE = 10 * 60
#: The share of a core that a resting process may use, as for the thread that watches its lease.
_RESTING = 0.02


class Activity:
    """Samples whether a lease's processes work, and tells the holder once when it is idle."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        limit = parse_duration(IDLE_VARIABLE, os.environ.get(IDLE_VARIABLE) or _DEFAULT_IDLE)
        #: Seconds between two samples. One takes the driver 3 ms.
        self._period = min(limit / 20, 3)
        #: It allows for the time until the next sample, so that a busy lease never looks idle.
        self.idle_after = limit + self._period + 2 if limit < 2**32 else None
        self.start()
        self._memory: object = None
        self._cpu_seconds = self._cpu_excess = 0.0
        self._told = self._message_waits = False

    def start(self) -> None:
        """Count from now, so that time in the queue is not taken for idleness."""
        self._sampled = self.last_work = time.time()

    def may_be_working(self, lease: Lease) -> bool:
        """Take a sample if one is due, and return whether it shows work or cannot rule it out."""
        now = time.time()
        if 0 <= now - self._sampled < self._period or self.idle_after is None:
            return False
        since, self._sampled = self._sampled, now
        if self._has_worked(lease, since):
            self.last_work, self._told = now, False
            return True
        if now - self.last_work > self.idle_after and not self._told and not self._message_waits:
            self._told = self._message_waits = True
            _at_next_cell(lambda: self._tell(lease.id))
        return False

    def _has_worked(self, lease: Lease, since: float) -> bool:
        memory, worked, may_be_hidden = [], False, False
        for card in (card for card in self._machine.cards if card.uuid in lease.parts):
            reading = self._machine.gpus.read(card)
            # Samples are stamped when they are taken, a little before they can be read.
            working = self._machine.gpus.working(card, since - 1)
            if reading is None or not reading.itemised or working is None:
                return True
            found = attribute(reading, [lease]).processes
            own = [process for process in found if process.lease]
            memory += own
            # The work of a client of MPS is put down to its server.
            servers = [process for process in found if process.kind == "service"] if own else []
            worked |= any(working.get(process.pid) for process in [*own, *servers])
            may_be_hidden |= any(working.values()) or any(p.pid in working for p in own)
        # NVML rounds light work down to nothing, and beside a busy neighbour it takes no sample.
        worked |= self._uses_cpu({process.pid for process in memory}, since) and may_be_hidden
        # A process that came and went between two samples is known only by its changes of memory.
        worked |= self._memory not in (None, memory)
        self._memory = memory
        return worked

    def _uses_cpu(self, pids: set[int], since: float) -> bool:
        """Whether these processes have used more CPU time than resting ones do.

        The kernel counts in steps of 10 ms, so what is left over is carried to the next look.
        """
        total = sum(processes.stat(pid).cpu_seconds for pid in pids)
        excess = total - self._cpu_seconds - _RESTING * (time.time() - since) + self._cpu_excess
        self._cpu_seconds, self._cpu_excess = total, max(0, excess) if excess < 0.03 else 0
        return excess >= 0.03

    def _tell(self, lease_id: str) -> None:
        """Tell the holder that its lease is idle, and whom it keeps waiting."""
        from .._core import reasons

        self._message_waits = False
        if not self._told:  # It has worked again since.
            return
        snapshot, _ = self._machine.glance(self._machine.uuids)
        for lease in (lease for lease in snapshot.leases if lease.id == lease_id):
            kept_out = queue.kept_out_by(lease_id, snapshot.waiters, accounting.rooms(snapshot))
            names = ", ".join(reasons.who(waiter.holder) for waiter in kept_out[:4])
            indices = ",".join(str(c.index) for c in self._machine.cards if c.uuid in lease.parts)
            budget = show(min(part.budget for part in lease.parts.values()))
            keeps_waiting = f", and keeps {names} waiting" if names else ""
            console.say(
                f"your lease of {budget} on GPU {indices} has been idle for "
                f"{show_duration(time.time() - self.last_work)}{keeps_waiting}. "
                "If you are done with it, release it or end this process."
            )


def _at_next_cell(action: Callable[[], None]) -> None:
    """Call *action* now, or in a notebook when the next cell starts.

    What a notebook's thread prints now would land under some old cell, and go unread.
    """
    shell = ipython()
    if shell is None:
        action()
        return

    def once(info: object) -> None:
        shell.events.unregister("pre_run_cell", once)
        action()

    shell.events.register("pre_run_cell", once)
