"""Who has how much of each card."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from .model import Lease, Reading, Snapshot
from .sizes import GiB, MiB

#: Memory that nobody owns up to, below which a card still counts as unused. The driver keeps a
#: few MiB for each process outside that process's own figure.
STRAY = 256 * MiB
#: Where the display's memory cannot be told apart, this much is put down to it at most.
DESKTOP = 2 * GiB


@dataclass(frozen=True)
class Tenant:
    """A lease, with its sub-leases, as it weighs on one card."""

    lease: Lease
    #: The larger of its budget and its use.
    amount: int
    used: int | None = None


@dataclass(frozen=True)
class Room:
    """Memory to hand out on one card: the card's own, or a lease's for its sub-leases."""

    reading: Reading
    size: int
    #: What a share is a share of.
    offer: int
    tenants: tuple[Tenant, ...]
    #: Held by no tenant. It includes `display`. Within a lease it is the holder's own use.
    outsiders: int
    display: int = 0
    #: Whether some outsider computes here.
    busy: bool = False
    #: How much of `free` is in doubt until the driver has cleared up after a dead holder.
    unsettled: int = 0
    within: Lease | None = None

    @property
    def free(self) -> int:
        return self.size - self.outsiders - sum(t.amount for t in self.tenants)

    def keeping(self, ids: Collection[str]) -> Room:
        """The room once every lease but these has ended. Idle contexts stay."""
        kept = tuple(t for t in self.tenants if t.lease.id in ids or t.lease.idle)
        return replace(self, tenants=kept, unsettled=0)


def rooms(snapshot: Snapshot, within: str | None = None) -> dict[str, Room]:
    """The rooms of the machine, or those of the lease *within*, by UUID."""
    found = {}
    for reading in snapshot.readings:
        uuid = reading.card.uuid
        books = _Books(reading, [lease for lease in snapshot.leases if uuid in lease.parts])
        room = books.card_room([lease for lease in snapshot.gone if uuid in lease.parts])
        if within is None:
            found[uuid] = room
        elif within in books.leases:
            found[uuid] = books.lease_room(books.leases[within], room.offer)
    return found


def use_of(snapshot: Snapshot, lease: Lease) -> dict[str, int | None]:
    """What a lease and its sub-leases use on each of its cards."""
    found: dict[str, int | None] = dict.fromkeys(lease.parts)
    for reading in snapshot.readings:
        uuid = reading.card.uuid
        if uuid in found:
            here = [other for other in snapshot.leases if uuid in other.parts]
            found[uuid] = _Books(reading, here).tenant(lease).used
    return found


class _Books:
    """The leases of one card, as a tree, with what each of them uses."""

    def __init__(self, reading: Reading, leases: Sequence[Lease]) -> None:
        self.reading = reading
        self.uuid = reading.card.uuid
        self.leases = {lease.id: lease for lease in leases}
        self.children: dict[str | None, list[Lease]] = {}
        for lease in leases:
            self.children.setdefault(self._parent(lease), []).append(lease)
        self.use: dict[str | None, int] = {}
        for process in reading.processes:
            self.use[process.lease] = self.use.get(process.lease, 0) + (process.memory or 0)

    def _parent(self, lease: Lease) -> str | None:
        """A sub-lease that has outlived its parent is an ordinary lease."""
        parent = self.leases.get(lease.parent or "")
        # Only an older lease can be a parent, so a damaged ledger cannot make a cycle.
        return parent.id if parent and not parent.idle and parent.since < lease.since else None

    def _own_use(self, lease: Lease) -> int | None:
        if self.reading.itemised and lease.holder and lease.holder.on_host:
            return self.use.get(lease.id, 0)
        return None

    def tenant(self, lease: Lease) -> Tenant:
        if lease.holder is None:
            return Tenant(lease, self.reading.capacity)
        part = lease.parts[self.uuid]
        used = self._own_use(lease)
        amount = min(part.held, self.reading.used) if used is None else used
        for child in map(self.tenant, self.children.get(lease.id, ())):
            amount += child.amount
            used = None if used is None or child.used is None else used + child.used
        return Tenant(lease, max(part.budget, amount), used)

    def card_room(self, gone: Sequence[Lease]) -> Room:
        reading = self.reading
        tenants = tuple(map(self.tenant, self.children.get(None, ())))
        unseen = [t for t in tenants if t.used is None]
        rest = max(0, reading.used - sum(t.used or 0 for t in tenants))
        remembered = self._remembered([t.lease for t in unseen])
        # `rest` mixes outsiders with the leases that we cannot see into. Counting all of it on top
        # of their budgets would count their use twice, and halve the card.
        outsiders = max(min(remembered, rest), rest - sum(t.amount for t in unseen))
        display = min(self._display(outsiders), reading.capacity)
        outsiders = max(outsiders, display)

        strangers = sum(p.kind == "compute" and p.lease is None for p in reading.processes)
        busy = strangers > sum(len(self.children.get(t.lease.id, ())) + 1 for t in unseen)
        # A dead holder's memory may be hiding behind unspent budgets. Or it may look like a new
        # outsider, and a grant made now would remember it as one.
        dying = sum(max(g.parts[self.uuid].budget, g.parts[self.uuid].held) for g in gone)
        unsettled = min(dying, max(0, rest - outsiders))
        if gone and outsiders > max(remembered, self._remembered(gone), display) + 64 * MiB:
            unsettled = reading.capacity
        return Room(
            reading,
            size=reading.capacity,
            offer=reading.capacity - display,
            tenants=tenants,
            outsiders=outsiders,
            display=display,
            busy=busy or outsiders - display > STRAY,
            unsettled=unsettled,
        )

    def lease_room(self, lease: Lease, offer: int) -> Room:
        part = lease.parts[self.uuid]
        used = self._own_use(lease)
        own = part.held if used is None else used
        tenants = tuple(map(self.tenant, self.children.get(lease.id, ())))
        return Room(self.reading, part.budget, offer, tenants, own, busy=own > 0, within=lease)

    def _remembered(self, leases: Sequence[Lease]) -> int:
        """What outsiders held at the latest grant, which took the earlier ones into account."""
        notes = [(lease.granted, lease.parts[self.uuid].outsiders) for lease in leases]
        return max((note for note in notes if note[1] is not None), default=(0, 0))[1] or 0

    def _display(self, outsiders: int) -> int:
        reading = self.reading
        if reading.unified:
            # The system's own use takes the display's place: always there, and never on offer.
            listed = (p.memory or 0 for p in reading.processes if p.lease is None)
            return max(0, outsiders - sum(listed)) if reading.itemised else outsiders
        screens = [p.memory for p in reading.processes if p.kind == "display" and not p.lease]
        if reading.itemised or (screens and None not in screens):
            return sum(memory or 0 for memory in screens)
        return min(outsiders, DESKTOP, reading.capacity // 3) if reading.screen or screens else 0
