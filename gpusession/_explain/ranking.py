"""Weighs the clues in a log, and orders the causes."""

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
    OWN_MEMORY,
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

_MAX_SPREAD = 50  # A cause this far behind the first is not listed.
_AMBIGUOUS = 50
_LAST_RESORT = 24  # A clue this weak says only that something failed.
_MAX_QUOTES = 3
_MAX_CAUSES = 4


def rank(seen: Seen, reported: tables.Reported) -> list[Cause]:
    """Return the causes that the phrases and errors found in a log point to, likeliest first."""
    clues = [*_clues_from_rules(FAILURES, seen), *tables.clues(seen, reported)]
    if impossible := list(memory.impossible_size_clues(seen)):
        # Neither a smaller batch nor an empty card would help.
        clues = impossible + [c for c in clues if c.cause not in (OWN_MEMORY, CONTENTION)]
    if not clues:
        return []
    if any(clue.weight > _LAST_RESORT for clue in clues):
        clues = [clue for clue in clues if clue.weight > _LAST_RESORT]

    # Figures and versions appear in healthy logs too, so they only decide between suspects.
    suspects = {clue.cause for clue in clues}
    if CONTENTION in suspects:
        suspects.add(DUPLICATE)
    # A plain lack of memory says nothing of the set-up; a library that fails to work may.
    if any(clue.cause == LIBRARY and clue.weight <= _AMBIGUOUS for clue in clues):
        suspects |= {ARCH, CONTENTION, DRIVER, EXCLUSIVE}
    support = (*memory.clues(seen), *versions.clues(seen), *_clues_from_rules(CONTEXT, seen))
    clues += [clue for clue in support if clue.cause in suspects]
    if versions.card_fits(seen):
        clues = [clue for clue in clues if clue.cause != ARCH or clue.weight > _AMBIGUOUS]

    by_cause: dict[str, list[Clue]] = {}
    for clue in sorted(clues, key=lambda clue: -clue.weight):
        by_cause.setdefault(clue.cause, []).append(clue)
    order = sorted(by_cause.values(), key=_score, reverse=True)[:_MAX_CAUSES]
    return [
        _build_cause(group) for group in order if _score(group) > _score(order[0]) - _MAX_SPREAD
    ]


def _clues_from_rules(rules: Iterable[Rule], seen: Seen) -> Iterator[Clue]:
    for rule in rules:
        if phrase := next(filter(seen.__contains__, rule.phrases), None):
            evidence = f'"{quote(phrase, seen[phrase][0])}"'
            for place, (cause, weight) in enumerate(rule.weights.items()):
                yield Clue(cause, weight, evidence, rule.fix if place == 0 else "")


def _score(group: list[Clue]) -> float:
    # One failure sets off many messages, so more of them only break a tie.
    return group[0].weight + min(len(group), 4) / 5


def _build_cause(group: list[Clue]) -> Cause:
    """Make a `Cause` of all the clues for it, which are ordered by falling weight."""
    best = group[0]
    evidence: list[str] = []
    for clue in group:
        # Several rules, and a table, may have found the same words.
        words = clue.evidence.split('"')[1] if clue.evidence.startswith('"') else clue.evidence
        words = words.rpartition(" ... ")[2].lstrip(":(- ").lower()
        if not any(words in earlier.lower() for earlier in evidence):
            evidence.append(clue.evidence)
    quoted = "; ".join(evidence[:_MAX_QUOTES])
    return Cause(best.cause, quoted, CHECKS[best.cause], best.fix or FIXES[best.cause])
