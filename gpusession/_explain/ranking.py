"""Weigh the clues in a log, and order the causes."""

from collections.abc import Iterable, Iterator

from . import memory, tables, versions
from .causes import (
    ARCH,
    CHECKS,
    CONTENTION,
    DRIVER,
    DUPLICATE,
    EXCLUSIVE,
    FIXES,
    LIBRARY,
    Cause,
    Clue,
)
from .messages import CONTEXT, FAILURES, Rule
from .phrases import Seen, quote

PHRASES = (
    *(phrase for rule in (*FAILURES, *CONTEXT) for phrase in rule.phrases),
    *tables.PHRASES,
    *memory.PHRASES,
    *versions.PHRASES,
)

_SPREAD = 50  # A cause this far behind the first is not worth the reader's time.
_AMBIGUOUS = 50
_LAST_RESORT = 24  # A clue this weak says only that something failed.
_QUOTED = 3
_MOST_CAUSES = 4


def rank(seen: Seen, reported: tables.Reported) -> list[Cause]:
    clues = [*_apply(FAILURES, seen), *tables.clues(seen, reported)]
    if not clues:
        return []
    clues = [clue for clue in clues if clue.weight > _LAST_RESORT] or clues

    # Figures and versions appear in healthy logs too, so they only decide between suspects.
    suspects = {clue.cause for clue in clues}
    if CONTENTION in suspects:
        suspects.add(DUPLICATE)
    # A plain lack of memory says nothing of the set-up; a library that fails to work may.
    if any(clue.cause == LIBRARY and clue.weight <= _AMBIGUOUS for clue in clues):
        suspects |= {ARCH, CONTENTION, DRIVER, EXCLUSIVE}
    support = (*memory.clues(seen), *versions.clues(seen), *_apply(CONTEXT, seen))
    clues += [clue for clue in support if clue.cause in suspects]
    if versions.card_fits(seen):
        clues = [clue for clue in clues if clue.cause != ARCH or clue.weight > _AMBIGUOUS]

    by_cause: dict[str, list[Clue]] = {}
    for clue in sorted(clues, key=lambda clue: -clue.weight):
        by_cause.setdefault(clue.cause, []).append(clue)
    order = sorted(by_cause.values(), key=_score, reverse=True)[:_MOST_CAUSES]
    return [_cause(group) for group in order if _score(group) > _score(order[0]) - _SPREAD]


def _apply(rules: Iterable[Rule], seen: Seen) -> Iterator[Clue]:
    for rule in rules:
        if phrase := next(filter(seen.__contains__, rule.phrases), None):
            evidence = f'"{quote(phrase, seen[phrase][0])}"'
            for place, (cause, weight) in enumerate(rule.weights.items()):
                yield Clue(cause, weight, evidence, "" if place else rule.fix)


def _score(group: list[Clue]) -> float:
    # One failure sets off many messages, so more of them only break a tie.
    return group[0].weight + min(len(group), 4) / 5


def _cause(group: list[Clue]) -> Cause:
    best = group[0]
    evidence: list[str] = []
    for clue in group:
        # Several rules, and a table, may have found the same words.
        words = clue.evidence.split('"')[1] if clue.evidence.startswith('"') else clue.evidence
        words = words.rpartition(" ... ")[2].lstrip(":(- ").lower()
        if not any(words in earlier.lower() for earlier in evidence):
            evidence.append(clue.evidence)
    quoted = "; ".join(evidence[:_QUOTED])
    return Cause(best.cause, quoted, CHECKS[best.cause], best.fix or FIXES[best.cause])
