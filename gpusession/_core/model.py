"""The facts that decisions are made from. Unknown is always None, never zero.

They are named tuples because each frozen dataclass would add a millisecond to every start.
Annotations kept as text would add to it too, since each is compiled.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from ..errors import Reason as Reason  # Pickles find it here.
from .sizes import WHOLE, Size

if TYPE_CHECKING:
    from .policy import Policy

Mode = Literal["shared", "exclusive", "prohibited"]


class Card(NamedTuple):
    """Something that can be claimed: a GPU, or a MIG slice of one."""

    index: int  # type: ignore[assignment]
    uuid: str
    name: str
    bus: str | None = None
    capability: tuple[int, int] | None = None
    memory: int | None = None
    #: For a MIG slice, the UUID of the GPU that it is cut from.
    parent: str | None = None
    #: Why the driver cannot reach it.
    fault: str | None = None


class Process(NamedTuple):
    """A process that NVML lists on a card."""

    pid: int
    memory: int | None
    #: A service, such as the MPS server, holds memory but does no work of its own.
    kind: Literal["compute", "display", "service"] = "compute"
    #: The id of the lease that it runs under.
    lease: str | None = None
    #: If it has none here, the id of the lease on another card that it was started under.
    strayed_from: str | None = None


class Reading(NamedTuple):
    """A card at one instant."""

    card: Card
    total: int
    reserved: int
    #: Without the driver's reserve.
    used: int
    mode: Mode = "shared"
    processes: tuple[Process, ...] = ()
    #: Whether `processes` is complete, has sizes, and has PIDs that mean something to us.
    itemised: bool = True
    #: Whether it may be driving a screen.
    screen: bool = False
    #: Whether its memory is the system's.
    unified: bool = False

    @property
    def capacity(self) -> int:
        return self.total - self.reserved


class Holder(NamedTuple):
    """The process that has a lease, or waits for one."""

    pid: int
    user: str
    uid: int
    #: False inside a PID namespace, where `pid` is not the number that NVML reports.
    on_host: bool
    label: str | None = None


class Part(NamedTuple):
    """What a lease has on one card."""

    budget: int
    #: The holder's own estimate of its use, for readers that NVML does not tell.
    held: int = 0
    #: What outsiders held at the grant, for the same readers.
    outsiders: int | None = None
    #: When that figure was last seen for certain, rather than carried over from an earlier lease.
    measured: float = 0.0


class Offer(NamedTuple):
    """A holder's statement that its lease can be parked."""

    #: "later" for a notebook that is still in use, "now", or "leaving" once it has begun to park.
    when: str
    #: While it is leaving, the bytes that it moves to the host's memory.
    moving: int = 0


class Parked(NamedTuple):
    """What is kept of a lease while its memory is on the host."""

    since: float
    #: The budget that it had, and will have again.
    budget: int


class Load(NamedTuple):
    """The share of its time in which a job keeps a GPU working, when it has that GPU to itself."""

    #: Over its whole run, and over those seconds of it in which it did any work.
    share: float
    while_working: float
    #: How long such a run takes, if that is known.
    seconds: float | None

    def updated_by(self, partial: "Load") -> "Load":
        """Returns this load of a whole run, raised if a part of a run has shown harder work.

        A part tells how hard the job works, but not in how much of its time it does.
        """
        least = 0.01  # A load below this has been rounded to zero.
        growth = max(1, partial.while_working / max(self.while_working, least))
        share = min(1, max(self.share, least) * growth)
        return Load(round(share, 2), partial.while_working, self.seconds)


class Limit(NamedTuple):
    """The most that a scheduler allows on one GPU."""

    uuid: str
    size: Size
    #: Who is limited, in words, such as "Slurm job 12".
    of: str
    #: Whether it holds for the sum of all the leases that have the same `of`.
    pooled: bool = True

    def __str__(self) -> str:
        return f"{self.of} may use only {self.size}"


class Lease(NamedTuple):
    """Memory that is set aside for one holder, on one or more cards."""

    id: str
    #: None if the entry cannot be read. It then claims its cards whole.
    holder: Holder | None
    parts: Mapping[str, Part]
    size: Size = WHOLE
    since: float = 0.0
    #: When `parts` were last admitted.
    granted: float = 0.0
    #: The lease that this one is a part of.
    parent: str | None = None
    #: No claim: only a note that a process without a session still holds memory.
    released: bool = False
    #: When its holder was found dead.
    ended: float | None = None
    #: The seconds without work after which it counts as idle, and the PID that watches for work.
    idle_after: float | None = None
    watcher: int | None = None
    #: If it is idle, when it last did work on the GPU.
    idle_since: float | None = None
    low: bool = False
    offer: Offer | None = None
    #: Others read a parked lease as a released one that holds nothing.
    parked: Parked | None = None
    limits: tuple[Limit, ...] = ()
    #: If it is a client of an MPS server, a name for that server.
    server: str | None = None
    #: Whether ``mem="auto"`` has sized it, and so packs it by load.
    auto: bool = False
    load: Load | None = None
    guessed_load: Load | None = None
    #: Whether it is working on the GPU now. None if it does not say.
    working: bool | None = None
    #: If it is paused, for whom.
    paused_for: str | None = None
    #: Whether its request and the machine allow it to be parked. Only an offer shows that it can.
    parkable: bool = False
    #: Whether an earlier release has granted it, which knows nothing of house rules.
    is_unruled: bool = False

    @property
    def likely_load(self) -> Load | None:
        return self.load or self.guessed_load

    @property
    def is_leaving(self) -> bool:
        return self.offer is not None and self.offer.when == "leaving"


class Want(NamedTuple):
    """A request, in terms that any process can decide."""

    size: Size
    count: int  # type: ignore[assignment]
    #: The UUIDs that would do.
    gpus: tuple[str, ...]
    #: "spread", "pack", or "order" for the order of `gpus`.
    policy: str = "spread"
    #: The lease to take a part of.
    parent: str | None = None
    #: The asker's own entry, which the grant takes the place of.
    replaces: str | None = None
    #: A lease that will not end before this request is served.
    owner: str | None = None
    #: Whether it will be a client of an MPS server, rather than a rival to one.
    mps: bool = False
    #: Whether it waits behind every normal request.
    low: bool = False
    #: If some models are preferred, a number for each of `gpus`. The lowest is best.
    preferences: tuple[int, ...] = ()
    #: Whether it is a parked lease that wants its room back.
    returning: bool = False
    limits: tuple[Limit, ...] = ()
    #: The MPS server that it is certain to be a client of.
    server: str | None = None
    #: How many bytes its share may shrink by, beyond what any share may.
    slack: int = 0
    #: If `size` is not free, it takes the largest room of at least so many bytes. With 0 it waits.
    least: int = 0
    #: Whether it does that only where no working lease is in the way, whose end would bring more.
    waits_for_leases: bool = False
    #: Whether it is packed by load, and the load that its job has had before.
    auto: bool = False
    load: Load | None = None
    #: If `load` is not known, that of its runs with other arguments. Those may have been small
    #: trials, so nothing that protects a neighbour may rest on it.
    guessed_load: Load | None = None
    #: The GPUs on which it has seen work that no lease publishes, such as an outsider's.
    seen_working: tuple[str, ...] = ()
    #: Whether it is low, and could be parked on each of its GPUs.
    parkable: bool = False
    #: The seconds after which its job is ended, if there is such a limit.
    max_time: float | None = None

    def only_on(self, gpus: Collection[str]) -> "Want":
        """Return the same request for those of its GPUs that are among *gpus*."""
        places = (n for uuid, n in zip(self.gpus, self.preferences, strict=False) if uuid in gpus)
        kept = tuple(uuid for uuid in self.gpus if uuid in gpus)
        return self._replace(gpus=kept, preferences=tuple(places))

    def as_lease(self, lease: Lease) -> Lease:
        """Return *lease* with all that it keeps of this request."""
        lease = lease._replace(low=self.low, limits=self.limits, server=self.server)
        lease = lease._replace(load=self.load, guessed_load=self.guessed_load)
        return lease._replace(auto=self.auto, parkable=self.parkable)

    @property
    def awaited(self) -> Size:
        """The size that it waits for."""
        return Size(nbytes=self.least) if self.least and not self.waits_for_leases else self.size

    @property
    def is_hidden_from_old_releases(self) -> bool:
        """Whether release 8493615 must not see it, as it would keep room that goes unused."""
        return self.low or bool(self.limits)


class Waiter(NamedTuple):
    """A request that stands in line."""

    id: str
    holder: Holder
    want: Want
    #: Nanoseconds, both. `turn` moves on when an earlier waiter of the same user is served.
    arrival: int
    turn: int
    stopped: bool = False
    #: The GPUs that a rule kept it from when it last looked. Earlier releases know no such rules,
    #: so they are not shown these GPUs, nor the waiter at all if too few are left.
    barred: tuple[str, ...] = ()
    #: Whether there were house rules when it last looked.
    sees_rules: bool = False

    @property
    def open_gpus(self) -> tuple[str, ...]:
        if not self.barred:
            return self.want.gpus
        return tuple(uuid for uuid in self.want.gpus if uuid not in self.barred)

    @property
    def is_held_back(self) -> bool:
        """Whether rules alone keep it waiting, so that it reserves nothing."""
        return bool(self.barred) and len(self.open_gpus) < self.want.count


class Snapshot(NamedTuple):
    """The cards and the ledger at one instant. Every decision is a function of one."""

    readings: tuple[Reading, ...]
    leases: tuple[Lease, ...] = ()
    waiters: tuple[Waiter, ...] = ()
    #: Leases whose holders died so lately that the driver may still count their memory.
    gone: tuple[Lease, ...] = ()
    now: float = 0.0
    #: All the machine's cards, also those that were not read.
    cards: Sequence[Card] = ()
    policy: "Policy | None" = None
