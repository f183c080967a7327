"""Parking a job: for a waiter if its priority is low, and whenever its owner asks."""

import os
import re
import signal
import sys
import time
from contextlib import suppress

import psutil

from .._caps import console
from .._core.durations import show_duration
from .._gpu.machine import Machine
from .._history import jobs, orders
from .._history.folder import StateFolder, StoreError
from .._history.record import Record, process_fields
from .._history.store import Store, update
from .._os import processes
from .._os.descriptors import Descriptor
from .._parking.parker import Cargo, Parker, Way
from .._parking.room import Room
from .._parking.tracer import Refusal
from .family import Family


class JobParker(Parker):
    def __init__(self, room: Room, family: Family, record: Record, *, low: bool, name: str) -> None:
        super().__init__(room)
        self._family, self._record, self._low, self._name = family, record, low, name
        self._lock: Descriptor | None = None
        self._parked_at: float | None = None
        self._parked_for = 0.0
        self._told: set[str] = set()
        #: If its restore has failed, the note that says so.
        self.loss: str | None = None

    @property
    def parked_seconds(self) -> float:
        since = self._parked_at
        return self._parked_for + (time.monotonic() - since if since else 0)

    @property
    def is_held(self) -> bool:
        return self._parked_at is not None

    def readiness(self) -> str | None:
        return "now" if self._low else None

    def is_ordered(self) -> bool:
        return self._order() == orders.PARK

    def way_back(self) -> Way | None:
        order = self._order()
        return None if order == orders.PARK else Way.FIRST if order == orders.RESUME else Way.LOW

    def members(self) -> list[int]:
        ours = self.tracer and self.tracer.pid
        return [process.pid for process in self._family.members() if process.pid != ours]

    def begin(self, users: list[int]) -> None:
        if self._record.token and self._record.id is not None:
            self._lock = orders.take_charge(self._record.folder, self._record.token.name)
        elif self._record.fields.get("kind") != "task":  # A task dies with its launcher anyway.
            raise Refusal("it is not in the history, so it could not be resumed", lasting=True)

    def before_lock(self) -> None:
        """If the launcher and the tracer are both killed from here on, `resume` can unlock it."""
        self._write()

    def commit(self, why: str) -> None:
        """The write also shows that none of its processes is held inside the store's lock."""
        parks = self._record.fields.get("parks", 0) + 1
        self._write(state="parked", note=f"It is parked {why}.", parks=parks)
        self._parked_at = time.monotonic()
        console.say(f"{self._name} is parked {why}.")

    def end(self, refusal: Refusal | None, *, is_lost: bool) -> None:
        away = self.parked_seconds - self._parked_for
        self._parked_for, self._parked_at = self._parked_for + away, None
        note = None
        if is_lost:
            self.loss = f"Its restore has failed, so it had to be killed: {refusal}."
            self._family.kill()
        elif refusal:
            note = self.tell(str(refusal))
            self._record.fields["parks"] = self._record.fields.get("parks", 0) - bool(away)
        elif away and not self.is_closed:
            console.say(f"{self._name} runs again, after {show_duration(away)} parked.")
        if (away or note) and not self.is_closed:
            self._record.save(state="running", note=note, parking=None)
        if self._record.token:
            orders.withdraw(
                self._record.folder, self._record.token.name, None if refusal else orders.RESUME
            )
        if self._lock:
            self._lock.close()

    def tell(self, why: str) -> str:
        if why not in self._told:
            self._told.add(why)
            console.say(f"{self._name} keeps its room and is not parked, since {why}.")
        return f"It could not be parked, since {why}."

    def close(self) -> None:
        """What is left of a parked job is killed, since it could never come back."""
        if self.cargo:
            self.is_closed = True
            self._family.kill()
        super().close()

    def _write(self, **fields: object) -> None:
        assert self.cargo is not None
        assert self.tracer is not None
        fields["parking"] = {
            "ledger": self.room.machine.ledger.location.path,
            "lease": self.room.id,
            "cargo": self.cargo,
            "tracer": process_fields(self.tracer.pid),
            "settings": {name: os.environ.get(name) for name in orders.MACHINE_SETTINGS},
        }
        try:
            if self._record.id is not None:
                store = Store(self._record.folder, patience=1)
                store.write(lambda db: update(db, fields, "id = ?", self._record.id))
        except StoreError as error:
            raise Refusal(f"that could not be recorded. {error.problem.rstrip('.')}") from None
        self._record.fields |= fields

    def _order(self) -> str | None:
        token = self._record.token
        return orders.read(self._record.folder, token.name) if token else None


class _Orphan(Parker):
    """A parked job whose launcher has gone."""

    def __init__(self, room: Room, family: Family, folder: StateFolder, token: str) -> None:
        super().__init__(room)
        self._family, self._folder, self._token = family, folder, token

    def way_back(self) -> Way | None:
        self.is_closed = not self._folder.is_alive(self._token)
        return Way.FIRST

    def members(self) -> list[int]:
        return [process.pid for process in self._family.members()]


def _tracers_of(family: Family) -> list[Family]:
    """Those of ours that hold it now. One may have taken over from the one that was recorded."""
    statuses = b"".join(processes.read(member.pid, "status") for member in family.members())
    pids = {int(pid) for pid in re.findall(rb"TracerPid:\s*([1-9][0-9]*)", statuses)}
    return [
        Family(pid) for pid in pids if b"_parking.tracer_main" in processes.read(pid, "cmdline")
    ]


def main(state: str, id: str, lock_fd: str) -> None:
    """Bring such a job back. It is a process of its own, since that may take hours."""
    if sys.platform != "linux":
        return
    store = Store(StateFolder(state))
    [job] = store.read(lambda db: jobs.by_ids(db, [int(id)]))
    if not job.parking or not job.token:
        return
    for name, value in job.parking["settings"].items():
        os.environ.update({name: value}) if value else os.environ.pop(name, None)
    machine, family = Machine(), Family(job.pid, job.pid_started, job.token)
    [lease] = (e for e in machine.ledger.read(machine.uuids).leases if e.id == job.parking["lease"])
    first = job.parking["tracer"]
    for tracer in [Family(first.get("pid"), first.get("pid_started")), *_tracers_of(family)]:
        for process in tracer.members():
            with suppress(psutil.Error):
                process.send_signal(signal.SIGUSR1)
        while not tracer.is_gone():  # It finishes the step that it is at.
            time.sleep(0.05)
    orphan = _Orphan(Room(machine, lease, None), family, store.folder, job.token)
    orphan.cargo = Cargo(*job.parking["cargo"])
    fields: dict[str, object] = {"state": "running", "note": None, "parking": None}
    if failure := orphan.come_back():
        fields |= {"state": "failed", "ended": time.time()}
        fields["note"] = f"Its restore has failed, so it had to be killed: {failure}."
        family.kill()
    with suppress(StoreError):
        store.write(lambda db: update(db, fields, "id = ? AND ended IS NULL", job.id))
    orders.withdraw(store.folder, job.token)
