"""Parking a job: for a waiter if its priority is low, and whenever its owner asks."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .._caps import console
from .._core.durations import show_duration
from .._core.lifecycle import Kind
from .._os.descriptors import Descriptor
from .._os.process_tree import ProcessTree, start_time
from .._store.folder import StoreError
from .._store.recorder import Recorder
from . import orders
from .lease import ParkableLease
from .orders import Order
from .parker import Parker, ReturnMode
from .tracer import CannotPark

#: What another process needs, to find the machine that a parked job is on.
_MACHINE_SETTINGS = ("GPUSESSION_DIR", "GPUSESSION_SIMULATE")
#: How often `gpusession park` is tried for a job that is caught at a bad moment.
_MOST_TRIES = 3


class JobParker(Parker):
    def __init__(
        self,
        lease: ParkableLease,
        processes: ProcessTree,
        recorder: Recorder,
        *,
        low: bool,
        name: str,
        unpause: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(lease)
        self._unpause = unpause
        self._processes, self._recorder, self._low, self._name = processes, recorder, low, name
        self._in_charge: Descriptor | None = None
        self._parked_at: float | None = None
        self._parked_before = 0.0
        self._told: set[str] = set()
        #: If its restore has failed, the note that says so.
        self.loss: str | None = None

    @property
    def parked_seconds(self) -> float:
        since = self._parked_at
        return self._parked_before + (time.monotonic() - since if since else 0)

    @property
    def is_held(self) -> bool:
        return self._parked_at is not None

    def readiness(self) -> str | None:
        return "now" if self._low else None

    def is_ordered(self) -> bool:
        return self._order() is Order.PARK

    def return_mode(self) -> ReturnMode | None:
        order = self._order()
        if order is Order.PARK:
            return None
        return ReturnMode.FIRST if order is Order.RESUME else ReturnMode.LOW

    def members(self) -> list[int]:
        tracer = self.tracer.pid if self.tracer else None
        return [process.pid for process in self._processes.members() if process.pid != tracer]

    def begin(self, users: list[int]) -> None:
        self._unpause()  # The driver refuses to lock a process twice.
        recorder = self._recorder
        if recorder.token_name and recorder.key:
            self._in_charge = orders.take_charge(recorder.folder, recorder.token_name)
        elif recorder.kind is not Kind.TASK:  # A task dies with its launcher anyway.
            raise CannotPark("it is not in the history, so it could not be resumed", lasting=True)

    def before_lock(self) -> None:
        """Records the checkpoint, so that `resume` can unlock the job even if we are killed."""
        with _refusing_if_not_recorded():
            self._recorder.note_checkpoint(self._for_resume())

    def commit(self, why: str) -> None:
        """Records the park. That also shows that no held process is inside the store's lock."""
        with _refusing_if_not_recorded():
            self._recorder.park(f"It was parked {why}.", self._for_resume())
        self._parked_at = time.monotonic()
        console.say(f"{self._name} is parked {why}.")

    def end(self, refusal: CannotPark | None, *, is_lost: bool) -> None:
        away = self.parked_seconds - self._parked_before
        self._parked_before, self._parked_at = self._parked_before + away, None
        note = None
        if is_lost:
            self.loss = restore_failure(refusal)
            self._processes.kill()
        elif refusal:
            note = self._explain_refusal(str(refusal))
        elif away and not self.is_closed:
            console.say(f"{self._name} runs again, after {show_duration(away)} parked.")
        if (away or note) and not self.is_closed:
            self._recorder.unpark(note, was_refused=refusal is not None and not is_lost)
        if token := self._recorder.token_name:
            # An order to park that stands is tried again at the next tick.
            may_succeed = refusal is None or (refusal.by_chance and self._refusals < _MOST_TRIES)
            orders.withdraw(self._recorder.folder, token, Order.RESUME if may_succeed else None)
        if self._in_charge:
            self._in_charge.close()

    def close(self) -> None:
        """Kills what is left of a parked job, since that could never come back."""
        if self.checkpoint:
            self.is_closed = True
            self._processes.kill()
        super().close()

    def _explain_refusal(self, why: str) -> str:
        """Tells the job's owner, once for each reason, and returns the note for the history."""
        if why not in self._told:
            self._told.add(why)
            console.say(f"{self._name} keeps its room and is not parked, since {why}.")
        return f"It could not be parked, since {why}."

    def _for_resume(self) -> dict[str, object]:
        """Returns the column `parking`, whose keys every release reads."""
        assert self.tracer is not None
        return {
            "ledger": self.lease.machine.ledger.location.path,
            "lease": self.lease.id,
            "cargo": self.checkpoint,
            "tracer": {"pid": self.tracer.pid, "pid_started": start_time(self.tracer.pid)},
            "settings": {name: os.environ.get(name) for name in _MACHINE_SETTINGS},
        }

    def _order(self) -> Order | None:
        token = self._recorder.token_name
        return orders.read(self._recorder.folder, token) if token else None


def restore_failure(why: CannotPark | None) -> str:
    return f"Its restore has failed, so it had to be killed: {why}."


@contextmanager
def _refusing_if_not_recorded() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise CannotPark(f"that could not be recorded. {error.problem.rstrip('.')}") from None
