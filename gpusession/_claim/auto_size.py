"""``mem="auto"`` for one claim: asking the history, and keeping to what the GPUs can give."""

from collections.abc import Mapping

from .._caps import console
from .._core import accounting, placement, sizing
from .._core.accounting import Room
from .._core.model import Want
from .._core.request import Identity, Request, describe
from .._core.sizes import LEAST_BUDGET, MiB, Size
from .._core.sizing import Estimate
from .._core.text import inert
from .._store import memory_samples
from .._store.database import Store
from .._store.folder import StoreError
from .grant import Grant
from .lease import HeldLease

#: A budget within this share of the most there is counts as all of it.
_NEARLY_ALL = 0.97


class Sizer:
    """Chooses the size of one claim.

    *default* is what the claim would get with no ``mem``, which is the most that it can have.
    *can_retry* says that a launcher will start the job again if it runs out of memory.
    """

    def __init__(
        self,
        request: Request,
        identity: Identity,
        default: Want,
        lease: HeldLease,
        *,
        can_retry: bool,
    ) -> None:
        self._identity, self._too_little = identity, request.too_little
        self._default, self._lease, self._can_retry = default, lease, can_retry
        snapshot, _ = lease.machine.glance(default.gpus)
        rooms = accounting.rooms(snapshot, default.parent)
        self._rooms = {uuid: rooms[uuid] for uuid in default.gpus if uuid in rooms}
        self._limits = {uuid: self._limit(room) for uuid, room in self._rooms.items()}
        self._most_of_cards = self._most = self._deciding(self._limits)
        self._floor = 0
        if floor := request.floor:
            sizes = (placement.nominal(room, floor) for room in self._rooms.values())
            self._floor = floor.nbytes or max(LEAST_BUDGET, min(sizes, default=0))
        self._estimate: Estimate | None = None
        #: The peak of its latest success with the same arguments.
        self._last_need = 0
        self._wanted = default.size
        self._takes_the_most = True

    def want(self) -> Want:
        """Returns what to ask for now. It reads the history anew, as a sibling may have ended."""
        in_all, left = self._allowed_by_rules()
        self._most = min(self._most_of_cards, max(LEAST_BUDGET, in_all))
        want = self._want_for(self._ask_history())
        # It would rather take what its user's limit leaves now than wait, perhaps for a server.
        wanted = want.size.nbytes or self._most
        if want.least and self._can_retry and want.least <= left < wanted:
            want, self._takes_the_most = want._replace(size=Size(nbytes=left)), False
        self._wanted = want.size
        return want

    def conclude(self, grant: Grant) -> None:
        """Notes in the grant whether there was more to have, and tells the user the size."""
        record = self._lease.record
        given = min(self._limits.get(uuid, self._most) for uuid in record.parts)
        if not self._takes_the_most or record.size != self._wanted:
            given = self._lease.budget
        if given < _NEARLY_ALL * self._most:
            grant.chosen_short_of_most = grant.claim.size
        self._announce()

    def _want_for(self, estimate: Estimate) -> Want:
        default = self._default._replace(waits_for_leases=not self._can_retry)
        self._takes_the_most = estimate.whole or estimate.nbytes >= _NEARLY_ALL * self._most
        if self._floor > self._most:  # It is refused, as that size by itself would be.
            return default._replace(size=Size(nbytes=self._floor))
        if self._most < self._last_need <= self._most_of_cards:
            # Within its user's limit it would only run out of memory. So the limit holds it back.
            return default._replace(size=Size(nbytes=self._last_need))

        least = estimate.least
        if estimate.whole:
            least = max(least, LEAST_BUDGET, min([self._most, *self._limits.values()]) // 4)
        if least < min(_NEARLY_ALL * self._most, self._most if estimate.whole else estimate.nbytes):
            default = default._replace(least=least)
        if not self._takes_the_most:
            return default._replace(size=Size(nbytes=estimate.nbytes))

        needed = _NEARLY_ALL * min(estimate.nbytes, self._most)
        large = [uuid for uuid in default.gpus if self._limits.get(uuid, needed) >= needed]
        shared = [uuid for uuid in large if uuid in self._rooms and self._owners(self._rooms[uuid])]
        has_no_whole_gpu = len(large) - len(shared) < default.count
        if (has_no_whole_gpu or self._most < self._most_of_cards) and self._most >= LEAST_BUDGET:
            return default._replace(size=Size(nbytes=self._most))
        return default.only_on(large)

    def _announce(self) -> None:
        assert self._estimate is not None
        record, why = self._lease.record, self._estimate.why
        if record.size != self._wanted:
            why += ", and that is the largest room that is free"
        elif self._takes_the_most and not self._estimate.whole:
            why += ", and there is no more to have"
        size = describe(record.size, len(record.parts))
        if record.size.whole and record.parent:
            size = "all of the inherited lease"
        simulated = " (simulated)" if self._lease.machine.simulated else ""
        name = inert(self._lease.holder.label or "")
        console.say(f'mem="auto" gives {name} {size}{simulated}, since {why}.')

    def _ask_history(self) -> Estimate:
        try:
            if self._lease.machine.simulated:
                known = sizing.UNKNOWN._replace(why="nothing is measured on simulated GPUs")
            else:
                runs = Store(timeout=2).read(lambda db: memory_samples.of_job(db, self._identity))
                known = sizing.estimate(*runs, most=self._most)
                self._last_need = next((run.peak for run in runs[0] if run.outcome == "done"), 0)
        except (StoreError, TypeError) as error:
            why = f"its history cannot be read. {getattr(error, 'problem', error)}".rstrip(".")
            known = self._estimate or sizing.UNKNOWN._replace(why=why)
        if self._too_little:
            known = sizing.after_out_of_memory(self._too_little, known)
        if self._floor:
            known = sizing.at_least(self._floor, known)
        self._estimate = known
        return known

    def _deciding(self, sizes: Mapping[str, int]) -> int:
        """Returns the most that it can have on each of as many GPUs as it needs."""
        return min(sorted(sizes.values())[-self._default.count :], default=0)

    def _allowed_by_rules(self) -> tuple[int, int]:
        """Returns the largest budget within its user's limit, and within what is left of that."""
        machine, default, most = self._lease.machine, self._default, self._most_of_cards
        file = machine.policy_file()
        if not (file and file.policy) or default.parent or default.parkable:
            return most, most
        from .._core.house_rules import Rules

        rules, user = Rules(file.policy, machine.glance(())[0]), self._lease.holder.user

        def sizes_within(worth: float) -> dict[str, int]:
            return {
                uuid: rules.budget_within(worth / default.count, user, uuid, limit)
                for uuid, limit in self._limits.items()
            }

        in_all = sizes_within(rules.left_beside(user, default.owner))
        left = sizes_within(rules.left_to(user))
        # A GPU that is reserved for the user is outside the limit, but helps only while it is free.
        if own := rules.own_gpus(user).intersection(left):
            rooms = accounting.rooms(machine.glance(own)[0])
            for uuid in own.intersection(rooms):
                left[uuid] = min(left[uuid], rooms[uuid].free // MiB * MiB)
        return self._deciding(in_all), self._deciding(left)

    def _limit(self, room: Room) -> int:
        parents_use = room.outsiders if room.within else 0
        most = placement.nominal(room, self._default.size)
        return min(most, min(room.size, room.offer) - parents_use - self._owners(room)) // MiB * MiB

    def _owners(self, room: Room) -> int:
        """Returns what an executor's caller holds here, which will not be free before the task."""
        owner = self._default.owner
        return sum(
            tenant.amount
            for tenant in room.tenants
            if tenant.lease.id == owner and not placement.is_idle_context(tenant)
        )
