"""Measuring leases in GPUs' worth of memory: a whole card is 1, and so are two halves."""

from collections import Counter
from collections.abc import Iterable, Sequence

from .model import Card, Lease
from .sizes import Size


class Worth:
    def __init__(self, cards: Sequence[Card]) -> None:
        of_whole_gpu: Counter[str] = Counter()
        for card in cards:
            of_whole_gpu[card.parent or card.uuid] += card.memory or 0
        self._memory = {card.uuid: card.memory or 0 for card in cards}
        #: For a MIG slice, this is the memory of all the slices of its GPU.
        self._gpu_memory = {card.uuid: of_whole_gpu[card.parent or card.uuid] for card in cards}

    def of_size(self, uuid: str, size: Size, budget: int) -> float:
        gpu_memory = self.memory_of(uuid)
        if size.nbytes is not None:
            return min(1, budget / gpu_memory) if gpu_memory else 1
        is_known = self._memory.get(uuid) and gpu_memory
        return (size.share or 1) * (self._memory[uuid] / gpu_memory if is_known else 1)

    def of_part(self, lease: Lease, uuid: str) -> float:
        return self.of_size(uuid, lease.size, lease.parts[uuid].budget)

    def memory_of(self, uuid: str) -> int:
        """A GPU that is hidden from this process is taken to be like the largest that it sees."""
        return self._gpu_memory.get(uuid) or max(self._gpu_memory.values(), default=0)

    @staticmethod
    def counted(leases: Iterable[Lease]) -> list[Lease]:
        """Leaves out sub-leases, parked leases, and what released sessions still hold."""
        claims = {lease.id: lease for lease in leases if not lease.released}
        return [lease for lease in claims.values() if lease.parent not in claims]
