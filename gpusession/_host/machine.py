"""The GPUs and the ledger together: one snapshot of the machine."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Sequence

from .._core.model import Card, Lease, Reading, Snapshot
from . import location, processes, simulation
from .folder import Folder
from .ledger import Ledger
from .nvml import Nvml
from .scan import Contents, scan, unregistered

_nvml = functools.cache(Nvml)


class Machine:
    """Raises `nvml.Unavailable` where there is no working driver."""

    def __init__(self) -> None:
        place = location.locate()
        self.gpus: Nvml | simulation.Simulation
        description = os.environ.get(simulation.SETTING)
        if description:
            self.gpus = simulation.Simulation(description)
            place = place.inside(self.gpus.name)
        else:
            self.gpus = _nvml()
        self.simulated = self.gpus.simulated
        self.cards: Sequence[Card] = self.gpus.cards()
        self.uuids = [card.uuid for card in self.cards]
        self.ledger = Ledger(place)

    def glance(self, uuids: Collection[str] | None = None) -> Snapshot:
        """For reports. It takes no lock, so a claim may happen while it reads."""
        contents = self.ledger.read(self.uuids)
        readings = self._read(self.uuids if uuids is None else uuids, contents)
        return Snapshot(readings, tuple(contents.leases), tuple(contents.waiters))

    def survey(self, folder: Folder, uuids: Collection[str]) -> tuple[Snapshot, dict[str, str]]:
        """For decisions, under the lock: a snapshot, and each entry's file by id."""
        # The ledger first: a lease that ends in between is then counted, rather than missed.
        contents = scan(folder, self.uuids)
        wanted = {*uuids, *(uuid for waiter in contents.waiters for uuid in waiter.want.gpus)}
        wanted.intersection_update(self.uuids)
        contents.leases += unregistered(self.ledger.location, contents, wanted)
        readings = self._read(wanted, contents)
        unseen = {reading.card.uuid for reading in readings if not reading.itemised}

        def lingers(lease: Lease) -> bool:
            on_host = lease.holder is not None and lease.holder.on_host
            return not self.simulated and (not on_host or not unseen.isdisjoint(lease.parts))

        self.ledger.sweep(folder, contents, lingers)
        entries = tuple(contents.leases), tuple(contents.waiters), tuple(contents.gone)
        return Snapshot(readings, *entries), contents.files

    def _read(self, uuids: Collection[str], contents: Contents) -> tuple[Reading, ...]:
        readings = (self.gpus.read(card) for card in self.cards if card.uuid in uuids)
        return tuple(processes.attribute(r, contents.leases) for r in readings if r)
