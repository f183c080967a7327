"""Today's parking, in the shape in which a launcher of release 46dd17f asks for it."""

import functools
from typing import Any

from . import today


def of_lease(old_machine: Any, old_lease: Any, *, mps: bool) -> Any:
    return today.load("_parking.checks").of_lease(_machine(), old_lease, mps=mps)


def Room(old_machine: Any, old_lease: Any, old_entry: Any) -> Any:
    entry = _Entry(old_entry) if old_entry else None
    return today.load("_parking.lease").ParkableLease(_machine(), old_lease, entry)


class JobParker:
    def __init__(self, room: Any, family: Any, record: Any, *, low: bool, name: str) -> None:
        transitions, recorder = today.load("_store.transitions"), today.load("_store.recorder")
        folder = today.load("_store.folder").StateFolder(record.folder.path)
        if record.id is None:  # It could not be recorded.
            job = transitions.NewJob(record.fields["kind"], 0, None, "", None)
        else:
            store = today.load("_store.database").Store(folder)
            [job] = store.read(lambda db: today.load("_store.jobs").by_ids(db, [record.id]))
        self._parker = today.load("_parking.job_parker").JobParker(
            room, family, recorder.Recorder(job, folder), low=low, name=name
        )

    @property
    def cargo(self) -> Any:
        return self._parker.checkpoint

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parker, name)


class _Entry:
    """Lets today's code change the launcher's own entry in the ledger."""

    def __init__(self, old_entry: Any) -> None:
        self._entry = old_entry

    def write(self, folder: Any, lease: Any) -> None:
        from .._os.native import Folder  # In this process, it is the old one.

        names = "parts", "parked", "released", "granted"
        changed = self._entry.value._replace(**{name: getattr(lease, name) for name in names})
        with Folder(self._entry.location) as old_folder:
            self._entry.write(old_folder, changed)


@functools.cache
def _machine() -> Any:
    return today.load("_gpu.machine").Machine()
