"""The GPUs and the ledger together: one snapshot of the machine."""

import functools
import os
import time
from collections.abc import Collection, Sequence

from .._core.model import Card, Lease, Reading, Snapshot
from .._ledger import location
from .._ledger.ledger import Ledger
from .._ledger.scan import Contents, scan, unregistered
from .._os.files import Location
from .._os.native import Folder
from . import attribution, simulation
from .gpus import Gpus
from .nvml import Nvml

_nvml = functools.cache(Nvml)


def ledger_location() -> Location:
    place, description = location.locate(), os.environ.get(simulation.SIMULATE_VARIABLE)
    return place.inside(simulation.Simulation(description).name) if description else place


class Machine:
    """Raises `nvml.Unavailable` where there is no working driver."""

    def __init__(self) -> None:
        place, description = ledger_location(), os.environ.get(simulation.SIMULATE_VARIABLE)
        self.gpus: Gpus = simulation.Simulation(description) if description else _nvml()
        self.simulated = self.gpus.simulated
        self.cards: Sequence[Card] = self.gpus.cards()
        self.uuids = [card.uuid for card in self.cards]
        self.ledger = Ledger(place)

    def inherited(self) -> Sequence[Card]:
        return self.gpus.inherited(self.cards)

    def bound(self) -> list[Card] | None:
        return self.gpus.bound(self.cards)

    def glance(self, uuids: Collection[str]) -> tuple[Snapshot, Contents]:
        """It takes no lock, so a claim may happen while it reads: nothing may be granted on it."""
        contents = self.ledger.read(self.uuids)
        return _snapshot(self._read(uuids, contents), contents), contents

    def survey(self, folder: Folder, uuids: Collection[str]) -> tuple[Snapshot, Contents]:
        """For decisions, under the lock. It also clears away the dead."""
        # The ledger first: a lease that ends in between is then counted, rather than missed.
        contents = scan(folder, self.uuids)
        contents.leases += unregistered(self.ledger.location, contents, self.uuids)
        readings = self._read(uuids, contents)
        unseen = {reading.card.uuid for reading in readings if not reading.itemised}

        def lingers(lease: Lease) -> bool:
            seen = lease.holder and lease.holder.on_host and unseen.isdisjoint(lease.parts)
            return not self.simulated and (not seen or bool(contents.waiters))

        self.ledger.sweep(folder, contents, lingers)
        return _snapshot(readings, contents), contents

    def _read(self, uuids: Collection[str], contents: Contents) -> tuple[Reading, ...]:
        """These GPUs, and those that anyone is waiting for."""
        wanted = set(uuids).union(*(waiter.want.gpus for waiter in contents.waiters))
        readings = (self.gpus.read(card) for card in self.cards if card.uuid in wanted)
        return tuple(attribution.attribute(r, contents.leases) for r in readings if r)


def _snapshot(readings: tuple[Reading, ...], contents: Contents) -> Snapshot:
    entries = tuple(contents.leases), tuple(contents.waiters), tuple(contents.gone)
    return Snapshot(readings, *entries, now=time.time())
