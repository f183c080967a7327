"""Of the users who wait, the one who holds least goes first.

Earlier releases go by each waiter's `turn` alone. So this order is not applied on top of the turns,
where two releases could each wait for the other. It is written into them, by sending waiters back.
"""

from collections import defaultdict

from .model import Snapshot, Waiter
from .worth import Worth

#: Seconds for which a waiter can be passed because its user holds more than another.
PASSED_FOR = 3600


def to_send_back(snapshot: Snapshot) -> list[Waiter]:
    """Returns the waiters that have to go to the back of the line, in their new order."""
    return [*_out_of_order(snapshot, low=False), *_out_of_order(snapshot, low=True)]


def _out_of_order(snapshot: Snapshot, *, low: bool) -> list[Waiter]:
    worth = Worth(snapshot.cards)
    held: dict[int, float] = defaultdict(float)
    for lease in worth.counted(snapshot.leases):
        if lease.holder and (low or not lease.low):  # Low leases keep no normal request waiting.
            held[lease.holder.uid] += sum(worth.of_part(lease, uuid) for uuid in lease.parts)

    def rank(waiter: Waiter) -> float:
        has_waited_long = snapshot.now - waiter.arrival / 1e9 > PASSED_FOR
        if waiter.want.returning:
            return -2
        return -1 if has_waited_long else round(held[waiter.holder.uid], 2)

    line = [
        waiter
        for waiter in sorted(snapshot.waiters, key=lambda w: (w.turn, w.arrival, w.id))
        if waiter.want.low == low
        and not (waiter.stopped or waiter.is_held_back or waiter.want.parent)
    ]
    wanted = sorted(line, key=rank)  # Equals keep their turns.
    # Those at the front that are in the right order among themselves can stay where they are.
    places = {waiter.id: place for place, waiter in enumerate(line)}
    for number in range(1, len(wanted)):
        if places[wanted[number].id] < places[wanted[number - 1].id]:
            return wanted[number:]
    return []
