"""The GPUs and the ledger together: one snapshot of the machine."""

import functools
import os
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from .._core.model import Card, Lease, Reading, Snapshot
from .._ledger import location
from .._ledger.ledger import Ledger
from .._ledger.scan import Contents, scan, unregistered
from .._os.files import Location
from .._os.native import Folder
from . import attribution, simulation
from .gpus import Gpus
from .nvml import Nvml

if TYPE_CHECKING:
    from .._policy import PolicyFile

POLICY_VARIABLE, _POLICY_PATH = "GPUSESSION_POLICY", "/etc/gpusession.toml"

_nvml = functools.cache(Nvml)


def ledger_location() -> Location:
    place, description = location.locate(), os.environ.get(simulation.SIMULATE_VARIABLE)
    return place.inside(simulation.Simulation(description).name) if description else place


class Machine:
    """The GPUs and their ledger. The constructor raises `nvml.Unavailable` without a driver."""

    def __init__(self) -> None:
        place, description = ledger_location(), os.environ.get(simulation.SIMULATE_VARIABLE)
        self.gpus: Gpus = simulation.Simulation(description) if description else _nvml()
        self.simulated = self.gpus.simulated
        self.cards: Sequence[Card] = self.gpus.cards()
        self.uuids = [card.uuid for card in self.cards]
        self.ledger = Ledger(place)
        named = os.environ.get(POLICY_VARIABLE)
        self._named_policy = os.path.abspath(named) if named else None

    def policy_file(self) -> "PolicyFile | None":
        """Read the house rules as they are now. Simulated GPUs have them only if named."""
        if not self._named_policy and (self.simulated or not os.path.lexists(_POLICY_PATH)):
            return None
        from .. import _policy

        return _policy.load(self._named_policy or _POLICY_PATH)

    def inherited(self) -> Sequence[Card]:
        return self.gpus.inherited(self.cards)

    def bound(self) -> list[Card] | None:
        return self.gpus.bound(self.cards)

    def glance(self, uuids: Collection[str]) -> tuple[Snapshot, Contents]:
        """Take a snapshot without the ledger's lock.

        A claim may happen while it reads, so nothing may be granted on it.
        """
        contents = self.ledger.read(self.uuids)
        readings = self._read(_with_waiters_gpus(uuids, contents), contents)
        return self._snapshot(readings, contents), contents

    def survey(
        self, folder: Folder, uuids: Collection[str], contents: Contents | None = None
    ) -> tuple[Snapshot, Contents]:
        """Take a snapshot to decide from, under the ledger's lock, and clear away the dead.

        *contents* is a scan that has just been made under the same lock.
        """
        # The ledger first: a lease that ends in between is then counted, rather than missed.
        contents = contents or scan(folder, self.uuids)
        contents.leases += unregistered(self.ledger.location, contents, self.uuids)
        return self.survey_only(folder, _with_waiters_gpus(uuids, contents), contents), contents

    def survey_only(self, folder: Folder, uuids: Collection[str], contents: Contents) -> Snapshot:
        """Like `survey`, but read no other GPU, and search for no lease whose entry was deleted.

        The caller has to ask `has_unregistered` before it acts on the snapshot.
        """
        readings = self._read(uuids, contents)
        unseen = {reading.card.uuid for reading in readings if not reading.itemised}

        def lingers(lease: Lease) -> bool:
            seen = lease.holder and lease.holder.on_host and unseen.isdisjoint(lease.parts)
            return not self.simulated and (not seen or bool(contents.waiters))

        self.ledger.sweep(folder, contents, lingers)
        return self._snapshot(readings, contents)

    def has_unregistered(self, contents: Contents, uuids: Collection[str]) -> bool:
        """Whether any of these GPUs has a live lease that is missing from *contents*."""
        return bool(unregistered(self.ledger.location, contents, uuids))

    def _read(self, uuids: Collection[str], contents: Contents) -> tuple[Reading, ...]:
        readings = (self.gpus.read(card) for card in self.cards if card.uuid in uuids)
        return tuple(attribution.attribute(r, contents.leases) for r in readings if r)

    def _snapshot(self, readings: tuple[Reading, ...], contents: Contents) -> Snapshot:
        entries = tuple(contents.leases), tuple(contents.waiters), tuple(contents.gone)
        file = self.policy_file()
        return Snapshot(readings, *entries, time.time(), self.cards, file.policy if file else None)


def _with_waiters_gpus(uuids: Collection[str], contents: Contents) -> set[str]:
    return set(uuids).union(*(waiter.want.gpus for waiter in contents.waiters))
