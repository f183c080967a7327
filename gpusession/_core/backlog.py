"""Which of a user's queued jobs stand in the machine's line. The rest wait their turn unseen."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

#: How many different requests for the same GPUs stand in line at once, and how many in all.
MOST_PER_PLACE, MOST = 4, 16

#: Equal for jobs that a rule treats alike.
Like = tuple[str, str, str | float | None]


class Candidate(NamedTuple):
    """The next job of a batch that nothing holds back."""

    job: int
    batch: int
    #: Equal for batches with the same request and priority, which therefore start in order.
    request: str
    #: Equal for batches that may go to the same GPUs.
    place: str
    low: bool = False
    #: Whether it goes ahead of the user's other jobs.
    next: bool = False
    #: Of those that go ahead, the highest goes first. 0 stands for the id of its batch.
    precedence: int = 0
    #: A reservation that is to come can hold back one job and not a shorter one.
    max_time: str | float | None = None
    #: Equal for the batches into which edits have split one `submit`. 0 stands for its batch's id.
    origin: int = 0

    @property
    def like(self) -> Like:
        return self.place, self.request, self.max_time


def rank(candidate: Candidate) -> tuple[bool, int, int]:
    """Return the sort key: normal jobs first, and among them the latest that is to go next."""
    precedence = (candidate.precedence or candidate.batch) if candidate.next else 0
    return candidate.low, -precedence, candidate.job


def find_held_back(
    candidates: Iterable[Candidate], verdicts: Mapping[int, bool], held_before: Collection[Like]
) -> set[int]:
    """Return the ids of the jobs that a rule holds back. *verdicts* says that of the jobs in line.

    Until it stands in line, a job is taken to be held back if its like was. Otherwise each start
    of a sweep would cost the jobs that have passed that sweep their places.
    """
    return {c.job for c in candidates if verdicts.get(c.job, c.like in held_before)}


def to_stand_in_line(
    candidates: Iterable[Candidate], held_back: Collection[int] = ()
) -> list[Candidate]:
    """Choose the first candidate for each request, and return them in order.

    Every place gets one before any gets more. The jobs of one `submit` keep their order, even if
    edits have changed their requests. Low jobs stay out of line until the normal ones for their
    place have all started. The jobs that a rule holds back, whose ids are in *held_back*, stay in
    line and keep out only their like.
    """
    first_of_its_like: dict[Like, Candidate] = {}
    origins_in_line: set[tuple[str, int]] = set()
    for candidate in sorted(candidates, key=rank):
        origin = candidate.place, candidate.origin or candidate.batch
        if origin in origins_in_line:
            continue
        first = first_of_its_like.setdefault(candidate.like, candidate)
        if first.job not in held_back:
            origins_in_line.add(origin)
    held = [c for c in first_of_its_like.values() if c.job in held_back][:MOST]
    firsts: dict[tuple[str, str], Candidate] = {}
    taken_by_normal: set[str] = set()
    for candidate in (c for c in first_of_its_like.values() if c not in held):
        if not candidate.low:
            taken_by_normal.add(candidate.place)
        elif candidate.place in taken_by_normal:
            continue
        firsts.setdefault((candidate.place, candidate.request), candidate)
    seen: Counter[str] = Counter()
    depths = {}
    for candidate in firsts.values():
        depths[candidate] = seen[candidate.place]
        seen[candidate.place] += 1
    chosen = sorted((c for c in depths if depths[c] < MOST_PER_PLACE), key=depths.__getitem__)
    return sorted([*held, *chosen[:MOST]], key=rank)
