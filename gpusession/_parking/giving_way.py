"""What a launcher does for the parking of one job. It costs little until that is needed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._caps import console
from .._core.lifecycle import Ending, Stop
from .._core.model import Lease
from .._core.request import Request
from .._gpu.machine import Machine
from .._ledger.entry import Entry
from .._os.process_tree import ProcessTree
from .._store.recorder import Recorder
from . import orders

if TYPE_CHECKING:
    from .job_parker import JobParker

#: What a launcher has said already. A sweep of a thousand tasks says it once.
_told: set[str] = set()


class GivingWay:
    """Makes a `JobParker` at once for a low job, and for any other when `park` asks for it."""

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
        if request.low and not lease.parent:
            self._prepare()

    @property
    def period(self) -> float:
        """The seconds until the next `tick` is due."""
        return 0.1 if self._parker else 0.5

    @property
    def parked_seconds(self) -> float:
        return self._parker.parked_seconds if self._parker else 0

    @property
    def is_parked(self) -> bool:
        """Whether it is parked, or on its way out or back."""
        return self._parker is not None and self._parker.checkpoint is not None

    def tick(self) -> None:
        token = self._recorder.token_name
        if not self._parker and token and orders.read(self._recorder.folder, token):
            self._prepare()
            if not self._parker:
                orders.withdraw(self._recorder.folder, token)
        if self._parker:
            self._parker.tick()

    def close(self) -> None:
        """Stops offering the job's room. A job that is parked is killed."""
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

    def _prepare(self) -> None:
        from . import checks
        from .job_parker import JobParker
        from .lease import ParkableLease

        if why := checks.of_lease(self._machine, self._lease, mps=self._request.mps):
            if why not in _told:
                _told.add(why)
                console.say(f"{self._name} will keep its room and not be parked, since {why}.")
            self._recorder.set_note(f"It cannot be parked, since {why}.")
            return
        processes = ProcessTree(self._pid, token=self._recorder.token_name)
        lease = ParkableLease(self._machine, self._lease, self._entry)
        self._parker = JobParker(
            lease, processes, self._recorder, low=self._request.low, name=self._name
        )
