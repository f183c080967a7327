"""How a launcher has one job give way, by pausing or parking it. It costs little until then."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from .._caps import console
from .._core.lifecycle import Ending, Stop
from .._core.model import Lease
from .._core.request import Request
from .._gpu.machine import Machine
from .._ledger import records
from .._ledger.entry import Entry
from .._ledger.scan import is_stale
from .._os.process_tree import ProcessTree
from .._store.recorder import Recorder
from . import orders
from .orders import Order

if TYPE_CHECKING:
    from .job_parker import JobParker
    from .pauser import Pauser

#: What a launcher has said already. A sweep of a thousand tasks says it once.
_told: set[str] = set()


class GivingWay:
    """A low job has a `Pauser` and a `JobParker`. Any other gets the latter when `park` asks."""

    def __init__(
        self,
        machine: Machine,
        lease: Lease,
        entry: Entry[Lease] | None,
        request: Request,
        recorder: Recorder,
        pid: int,
        name: str,
    ) -> None:
        """*entry* is given if the lease is this process's own."""
        self._machine, self._lease, self._entry = machine, lease, entry
        self._request, self._recorder, self._pid, self._name = request, recorder, pid, name
        self._parker: JobParker | None = None
        self._has_ended_parked = False
        self._pauser: Pauser | None = None
        #: For a part of a lease: for how long that lease has been paused, as of the latest tick.
        self._paused_outside, self._ticked_at = 0.0, time.monotonic()
        if request.low and not (lease.parent or request.gives_way_itself):
            self._prepare_pauser()
            self._prepare()

    @property
    def period(self) -> float:
        """The seconds until the next `tick` is due."""
        return 0.1 if self._parker or self._pauser else 0.5

    @property
    def seconds_given_up(self) -> float:
        """For how long the job has been parked or paused in all."""
        parked = self._parker.parked_seconds if self._parker else 0
        paused = self._pauser.paused_seconds if self._pauser else 0
        return parked + paused + self._paused_outside

    @property
    def is_paused(self) -> bool:
        return self._pauser is not None and self._pauser.is_paused

    @property
    def is_parked(self) -> bool:
        """Whether it is parked, or on its way out or back."""
        return self._parker is not None and self._parker.checkpoint is not None

    def tick(self) -> None:
        token = self._recorder.token_name
        if not self._parker and token and orders.read(self._recorder.folder, token) is Order.PARK:
            self._prepare()
            if not self._parker:
                orders.withdraw(self._recorder.folder, token)
        parker = self._parker
        if parker:
            parker.tick()
        if self._pauser and not (parker and parker.is_away):
            self._pauser.tick(can_be_parked=parker is not None and not parker.has_refused)
        if self._lease.parent:
            self._count_pause_of(self._lease.parent)

    def let_run(self, seconds: float) -> None:
        """Unlocks a paused job, so that it can act on a signal."""
        if self._pauser:
            self._pauser.let_run(seconds)

    def close(self) -> None:
        """Stops giving way. A job that is paused goes on, and one that is parked is killed."""
        if self._pauser:
            self._pauser.close()
        if self._parker and not self._parker.is_closed:
            self._has_ended_parked = self._parker.is_held
            self._parker.close()

    def amend(self, ending: Ending) -> Ending:
        """Adds what parking knows about the job's end. Call `close` first."""
        if self._parker and self._parker.loss:
            return ending._replace(stop=Stop.FAULT, note=self._parker.loss)
        if not self._parker or not self._has_ended_parked or ending.code == 0:
            return ending
        # The tracer kills a parked job that is sent a signal. That signal is what ended it.
        sent = self._parker.tracer.ended_by if self._parker.tracer else 0
        note = ending.note or "It was ended while it was parked."
        return ending._replace(code=-sent if sent else ending.code, note=note)

    def _count_pause_of(self, parent: str) -> None:
        """A launcher inside a paused job is not itself held still, as it is in a parked one."""
        now = time.monotonic()
        path = os.path.join(self._machine.ledger.location.path, records.pause_file(parent))
        with suppress(OSError):
            if not is_stale(os.stat(path).st_mtime):
                self._paused_outside += now - self._ticked_at
        self._ticked_at = now

    def _prepare_pauser(self) -> None:
        from . import checks
        from .lease import ParkableLease
        from .pauser import Pauser

        machine, lease = self._machine, self._lease
        why_not = checks.of_lease(machine, lease, mps=self._request.mps, traced=False)
        if not (why_not or machine.simulated):
            self._pauser = Pauser(ParkableLease(machine, lease, None), self._recorder, self._name)

    def _prepare(self) -> None:
        from . import checks
        from .job_parker import JobParker
        from .lease import ParkableLease

        if self._request.gives_way_itself:
            self._recorder.set_note(
                "It cannot be parked, since its cluster would take it for dead."
            )
            return
        if why := checks.of_lease(self._machine, self._lease, mps=self._request.mps):
            if why not in _told:
                _told.add(why)
                text = f"{self._name} will keep its room and not be parked, since {why}."
                if self._request.low and not (self._pauser or self._machine.simulated):
                    text += " Nor will it be paused while others work."
                console.say(text)
            self._recorder.set_note(f"It cannot be parked, since {why}.")
            return
        processes = ProcessTree(self._pid, token=self._recorder.token_name)
        lease = ParkableLease(self._machine, self._lease, self._entry)
        self._parker = JobParker(
            lease,
            processes,
            self._recorder,
            low=self._request.low,
            name=self._name,
            unpause=lambda: self.let_run(0),
        )
