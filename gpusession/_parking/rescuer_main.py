"""The helper that brings back a parked job whose launcher has died. That may take hours."""

import os
import re
import signal
import sys
import time
from contextlib import suppress

import psutil

from .._core.lifecycle import Ending, Stop
from .._gpu.machine import Machine
from .._os import processes
from .._os.process_tree import ProcessTree
from .._store import jobs, lost
from .._store.database import Store
from .._store.folder import StateFolder
from .._store.jobs import Job
from .._store.recorder import Recorder
from . import orders
from .job_parker import restore_failure
from .lease import ParkableLease
from .parker import Checkpoint, Parker, ReturnMode

assert sys.platform == "linux"


def serve(state: str, id: str) -> None:
    """It has inherited the lock which shows that someone is in charge of the job."""
    store = Store(StateFolder(state))
    [job] = store.read(lambda db: jobs.by_ids(db, [int(id)]))
    if not job.parking or not job.token:
        return
    for name, value in job.parking["settings"].items():
        if value:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)
    machine, tree = Machine(), ProcessTree(job.pid, job.pid_started, job.token)
    [lease] = (e for e in machine.ledger.read(machine.uuids).leases if e.id == job.parking["lease"])
    first = job.parking["tracer"]
    for tracer in [ProcessTree(first.get("pid"), first.get("pid_started")), *_tracers_of(tree)]:
        _ask_to_step_aside(tracer)

    orphan = _Orphan(ParkableLease(machine, lease, None), tree, store.folder, job)
    orphan.checkpoint = Checkpoint(*job.parking["cargo"])
    recorder = Recorder(job, store.folder)
    if failure := orphan.come_back():
        recorder.conclude(Ending(stop=Stop.FAULT, note=restore_failure(failure)))
        tree.kill()
    else:
        recorder.unpark()
    orders.withdraw(store.folder, job.token)


class _Orphan(Parker):
    def __init__(
        self, lease: ParkableLease, tree: ProcessTree, folder: StateFolder, job: Job
    ) -> None:
        super().__init__(lease)
        self._tree, self._folder, self._job = tree, folder, job

    def return_mode(self) -> ReturnMode | None:
        self.is_closed = not lost.is_alive(self._folder, self._job)
        return ReturnMode.FIRST

    def members(self) -> list[int]:
        return [process.pid for process in self._tree.members()]


def _tracers_of(tree: ProcessTree) -> list[ProcessTree]:
    """Returns our tracers that hold the job now. One may have taken over from the recorded one."""
    statuses = b"".join(processes.read(member.pid, "status") for member in tree.members())
    pids = {int(pid) for pid in re.findall(rb"TracerPid:\s*([1-9][0-9]*)", statuses)}
    return [
        ProcessTree(pid)
        for pid in pids
        if b"_parking.tracer_main" in processes.read(pid, "cmdline")
    ]


def _ask_to_step_aside(tracer: ProcessTree) -> None:
    for process in tracer.members():
        with suppress(psutil.Error):
            process.send_signal(signal.SIGUSR1)
    while not tracer.is_gone():  # It finishes the step that it is at.
        time.sleep(0.05)
