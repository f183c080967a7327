"""What earlier runs of each job have needed, for ``mem="auto"``."""

import hashlib
import time
from typing import NamedTuple

from .._core.request import Identity
from .._core.sizing import Run
from .store import Database

_MOST_RECALLED = 100


class Lesson(NamedTuple):
    identity: Identity
    run: Run


def remember(db: Database, lesson: Lesson) -> None:
    db.execute(
        "INSERT INTO runs (job, arguments, ended, outcome, budget, peak) VALUES (?, ?, ?, ?, ?, ?)",
        [*_keys(lesson.identity), time.time(), *lesson.run],
    )


def recall(db: Database, identity: Identity) -> tuple[list[Run], list[Run]]:
    """The job's runs with these very arguments, and all its runs; the newest first."""

    def newest(condition: str, *values: str) -> list[Run]:
        query = f"SELECT outcome, budget, peak FROM runs WHERE {condition} ORDER BY id DESC LIMIT ?"
        return [Run(*row) for row in db.execute(query, [*values, _MOST_RECALLED])]

    job, arguments = _keys(identity)
    return newest("arguments = ?", arguments), newest("job = ?", job)


def _keys(identity: Identity) -> list[str]:
    texts = ascii(identity.job), ascii(tuple(identity))
    return [hashlib.sha256(text.encode()).hexdigest()[:32] for text in texts]
