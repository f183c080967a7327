"""Of the users who wait, the one who holds least goes first.

Earlier releases go by each waiter's `turn` alone. So this order is not applied on top of the turns,
where two releases could each wait for the other. It is written into them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from .model import Snapshot, Waiter
from .queue import TURN_STEP, line_order
from .worth import Worth

#: Seconds for which a waiter can be passed because its user holds more than another.
PASSED_FOR = 3600


def new_turns(snapshot: Snapshot, latest: int) -> dict[str, int]:
    """Returns, by id, the turns that have to change. *latest* is a turn after everyone's."""
    turns: dict[str, int] = {}
    for low in (False, True):
        line = [
            waiter
            for waiter in sorted(snapshot.waiters, key=line_order)
            if waiter.want.low == low
            and not (waiter.stopped or waiter.is_held_back or waiter.want.parent)
        ]
        if len({waiter.holder.uid for waiter in line}) < 2:
            continue
        rank = _ranking(snapshot, counts_low=low)
        # The sorts are stable, so equals keep their turns.
        forward = _moved_forward(sorted(_fronts(line), key=rank))
        turns |= _sent_back(sorted(line, key=rank), latest) if forward is None else forward
    return turns


def _ranking(snapshot: Snapshot, *, counts_low: bool) -> Callable[[Waiter], float]:
    worth = Worth(snapshot.cards)
    held: dict[int, float] = defaultdict(float)
    for lease in worth.counted(snapshot.leases):
        if lease.holder and (counts_low or not lease.low):
            held[lease.holder.uid] += sum(worth.of_part(lease, uuid) for uuid in lease.parts)

    def rank(waiter: Waiter) -> float:
        if waiter.want.returning:
            return -2
        has_waited_long = snapshot.now - waiter.arrival / 1e9 > PASSED_FOR
        return -1 if has_waited_long else round(held[waiter.holder.uid], 2)

    return rank


def _fronts(line: Sequence[Waiter]) -> list[Waiter]:
    """Returns each user's waiters up to the last one that asks for other GPUs than those before it.

    The rest can be served only after one of these, and the order is then worked out anew.
    """
    firsts: dict[tuple[int, tuple[str, ...]], int] = {}
    for place, waiter in enumerate(line):
        firsts.setdefault((waiter.holder.uid, waiter.want.gpus), place)
    last_of_user = {uid: place for (uid, _), place in firsts.items()}
    return [w for place, w in enumerate(line) if place <= last_of_user[w.holder.uid]]


def _moved_forward(wanted: Sequence[Waiter]) -> dict[str, int] | None:
    """Reaches this order with few changes. It returns None if a turn would precede its arrival."""
    turns, following = {}, wanted[-1]
    for waiter in reversed(wanted[:-1]):
        if line_order(waiter) > line_order(following):
            waiter = waiter._replace(turn=following.turn - TURN_STEP)
            if waiter.turn < waiter.arrival:
                return None
            turns[waiter.id] = waiter.turn
        following = waiter
    return turns


def _sent_back(wanted: Sequence[Waiter], latest: int) -> dict[str, int]:
    """Those at the front that are in the right order among themselves stay where they are."""
    for number in range(1, len(wanted)):
        if line_order(wanted[number]) < line_order(wanted[number - 1]):
            return {waiter.id: latest + TURN_STEP * n for n, waiter in enumerate(wanted[number:])}
    return {}
