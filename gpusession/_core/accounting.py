"""Who has how much of each card."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from .model import Lease, Part, Reading, Snapshot
from .sizes import WHOLE, GiB, MiB

#: Memory that nobody owns up to, below which a card still counts as unused. The driver keeps a
#: few MiB for each process outside that process's own figure.
STRAY = 256 * MiB
#: Where the display's memory cannot be told apart, this much is put down to it at most.
DESKTOP = 2 * GiB

#: Seconds. After a holder's death, a grant waits `SETTLE` where its memory cannot be told apart,
#: and a waiter does not give up on that memory for `CLEAR_UP`.
SETTLE = 0.5
CLEAR_UP = 3.0
#: A process that has just released its session is most likely about to exit.
LEAVING = 15.0
#: A remembered outsider may have left unseen. After this it no longer lets others pass a waiter.
TRUSTED = 300.0


class Tenant(NamedTuple):
    """A lease, with its sub-leases, as it weighs on one card."""

    lease: Lease
    #: The larger of its budget and its use.
    amount: int
    used: int | None = None
    #: Whether it looks set to stay: an idle lease that cannot be parked, or what a session
    #: left behind long ago.
    lasting: bool = False
    #: Whether it is a waiter's grant that has not been taken up yet.
    promised: bool = False


class Room(NamedTuple):
    """Memory to hand out on one card: the card's own, or a lease's for its sub-leases."""

    reading: Reading
    size: int
    #: What a share is a share of.
    offer: int
    #: Held by no tenant. It includes `display`. Within a lease it is the holder's own use.
    outsiders: int
    display: int = 0
    #: Whether some outsider computes here.
    busy: bool = False
    #: How much of `free` is in doubt until the driver has cleared up after a dead holder.
    unsettled: int = 0
    #: Whether some of `outsiders` belongs to a holder that has just died.
    is_clearing: bool = False
    within: Lease | None = None
    #: The part of `outsiders`, and of `busy`, that is known not to go when the leases do.
    proven: int = 0
    proven_busy: bool = False
    #: When `outsiders` was last seen for certain.
    measured: float = 0.0
    #: Only `with_tenants` sets these three: the tenants, the sum of their amounts, and whether one
    #: of them has claimed the card whole.
    tenants: tuple[Tenant, ...] = ()
    taken: int = 0
    taken_whole: bool = False

    @property
    def free(self) -> int:
        return self.size - self.outsiders - self.taken

    def with_tenants(self, tenants: Iterable[Tenant]) -> "Room":
        """Return the same room with these tenants in place of its own."""
        tenants, taken, taken_whole = tuple(tenants), 0, False
        for tenant in tenants:
            taken += tenant.amount
            if tenant.lease.size == WHOLE and not tenant.lease.released:
                taken_whole = True
        return self._replace(tenants=tenants, taken=taken, taken_whole=taken_whole)

    def keeping(self, ids: Collection[str]) -> "Room":
        """Return the room as it will be once every busy lease but these has ended."""
        settled = self._replace(outsiders=self.proven, busy=self.proven_busy)
        settled = settled._replace(unsettled=0, is_clearing=False)
        return settled.with_tenants(t for t in self.tenants if t.lease.id in ids or t.lasting)


def unattributed(snapshot: Snapshot) -> Snapshot:
    """Return the snapshot as it looks from inside a container."""
    readings = (
        r._replace(
            processes=(),
            itemised=False,
            screen=r.screen or any(p.kind == "display" for p in r.processes),
        )
        for r in snapshot.readings
    )
    return snapshot._replace(readings=tuple(readings))


def rooms(snapshot: Snapshot, within: str | None = None) -> dict[str, Room]:
    """Work out the rooms of the machine, or those of the lease *within*, by UUID."""
    found, leases = {}, _by_card(snapshot)
    for reading in snapshot.readings:
        uuid = reading.card.uuid
        books = _Books(reading, leases[uuid], snapshot.now)
        room = books.card_room([lease for lease in snapshot.gone if uuid in lease.parts])
        if within is None:
            found[uuid] = room
        elif within in books.leases:
            found[uuid] = books.lease_room(books.leases[within], room.offer)
    return found


def use_of(snapshot: Snapshot, lease: Lease) -> dict[str, int | None]:
    """Add up what a lease and its sub-leases use on each of its cards."""
    leases = _by_card(snapshot)
    found: dict[str, int | None] = dict.fromkeys(lease.parts)
    for reading in snapshot.readings:
        uuid = reading.card.uuid
        if uuid in found:
            found[uuid] = _Books(reading, leases[uuid], snapshot.now).tenant(lease).used
    return found


def _by_card(snapshot: Snapshot) -> dict[str, list[Lease]]:
    """List the leases on each card that was read, by UUID."""
    found: dict[str, list[Lease]] = {reading.card.uuid: [] for reading in snapshot.readings}
    for lease in snapshot.leases:
        for uuid in lease.parts:
            if uuid in found:
                found[uuid].append(lease)
    return found


class _Books:
    """The leases of one card, as a tree, with what each of them uses."""

    def __init__(self, reading: Reading, leases: Sequence[Lease], now: float) -> None:
        self.reading = reading
        self.now = now
        self.uuid = reading.card.uuid
        self.leases = {lease.id: lease for lease in leases}
        self.children: dict[str | None, list[Lease]] = {}
        for lease in leases:
            parent = self._parent(lease) if lease.parent else None
            self.children.setdefault(parent, []).append(lease)
        self.use: dict[str | None, int] = {}
        for process in reading.processes:
            self.use[process.lease] = self.use.get(process.lease, 0) + (process.memory or 0)

    def _parent(self, lease: Lease) -> str | None:
        """Return its parent's id. A sub-lease that has outlived its parent is an ordinary lease."""
        parent = self.leases.get(lease.parent or "")
        # Only an older lease can be a parent, so a damaged ledger cannot make a cycle.
        return parent.id if parent and not parent.released and parent.since < lease.since else None

    def _own_use(self, lease: Lease) -> int | None:
        if self.reading.itemised and lease.holder and lease.holder.on_host:
            return self.use.get(lease.id, 0)
        return None

    def tenant(self, lease: Lease) -> Tenant:
        """Work out what a lease and its sub-leases use, and how much room they take."""
        if lease.holder is None:
            return Tenant(lease, self.reading.capacity)
        part = lease.parts[self.uuid]
        used = self._own_use(lease)
        amount = min(part.held, self.reading.used) if used is None else used
        for sub_lease in self.children.get(lease.id, ()):
            child = self.tenant(sub_lease)
            amount += child.amount
            used = None if used is None or child.used is None else used + child.used
        has_stayed = lease.released and abs(self.now - lease.since) > LEAVING
        is_idle_for_good = lease.idle_since is not None and lease.offer is None
        return Tenant(lease, max(part.budget, amount), used, has_stayed or is_idle_for_good)

    def card_room(self, gone: Sequence[Lease]) -> Room:
        reading = self.reading
        everyone = map(self.tenant, self.children.get(None, ()))
        tenants = [t for t in everyone if t.amount or not t.lease.parked]
        unseen = [t for t in tenants if t.used is None]
        exact = reading.itemised and not unseen
        # `rest` mixes outsiders with the leases that we cannot see into. Counting all of it on top
        # of their budgets would count their use twice, and halve the card.
        rest = max(0, reading.used - sum(t.used or 0 for t in tenants))
        excess = rest - sum(t.amount for t in unseen)
        note = self._latest_note([t.lease for t in unseen])
        remembered = min(note.outsiders or 0, rest)
        display = min(self._display(max(remembered, excess)), reading.capacity)
        outsiders = max(remembered, excess, display)

        dead = {lease.holder.pid for lease in gone if lease.holder and lease.holder.on_host}
        strangers = [p for p in reading.processes if p.kind == "compute" and p.lease is None]
        living = [p for p in strangers if p.pid not in dead]
        leased = sum(len(self.children.get(t.lease.id, ())) + 1 for t in unseen)
        if exact:
            proven = display + sum(p.memory or 0 for p in living) if gone else outsiders
        else:
            trusted = abs(self.now - note.measured) < TRUSTED
            proven = max(display, excess - self._dying(gone), remembered if trusted else 0)
            living = [] if gone else living
        room = Room(
            reading,
            size=reading.capacity,
            offer=reading.capacity - display,
            outsiders=outsiders,
            display=display,
            busy=len(strangers) > leased or outsiders - display > STRAY,
            unsettled=self._unsettled(gone, rest, outsiders, max(remembered, display), exact),
            is_clearing=bool(gone) and outsiders - proven > STRAY,
            proven=min(proven, outsiders),
            proven_busy=len(living) > leased or proven - display > STRAY,
            measured=self.now if excess >= remembered else note.measured,
        )
        return room.with_tenants(tenants)

    def lease_room(self, lease: Lease, offer: int) -> Room:
        part = lease.parts[self.uuid]
        used = self._own_use(lease)
        own = part.held if used is None else used
        room = Room(
            self.reading,
            size=part.budget,
            offer=offer,
            outsiders=own,
            busy=own > 0,
            within=lease,
            proven=own,
            proven_busy=own > 0,
        )
        return room.with_tenants(map(self.tenant, self.children.get(lease.id, ())))

    def _unsettled(
        self, gone: Sequence[Lease], rest: int, outsiders: int, expected: int, exact: bool
    ) -> int:
        """Return how much of the free memory is in doubt, since a holder has only just died.

        Its memory may be hiding behind unspent budgets. Or it may look like a new outsider, and a
        grant made now would remember it as one.
        """
        fresh = [lease for lease in gone if abs(self.now - (lease.ended or 0)) < SETTLE]
        if not fresh or (exact and all(lease.holder and lease.holder.on_host for lease in fresh)):
            return 0
        if outsiders > max(expected, self._latest_note(fresh).outsiders or 0) + 64 * MiB:
            return self.reading.capacity
        return min(self._dying(fresh), max(0, rest - outsiders))

    def _dying(self, gone: Sequence[Lease]) -> int:
        return sum(max(g.parts[self.uuid].budget, g.parts[self.uuid].held) for g in gone)

    def _latest_note(self, leases: Sequence[Lease]) -> Part:
        """Find the latest grant's note of the outsiders. It took the earlier ones into account."""
        noted = [lease for lease in leases if lease.parts[self.uuid].outsiders is not None]
        return max(noted, key=lambda lease: lease.granted).parts[self.uuid] if noted else Part(0)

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
