"""What earlier attempts of each job have needed, for ``mem="auto"``."""

import hashlib
import time
from contextlib import suppress
from typing import NamedTuple

from .._core.model import Load
from .._core.request import Identity
from .._core.sizing import RECENT_ANY, RECENT_SAME, Run
from .database import Database, Store
from .folder import StoreError

_MOST_READ = 100


class MemorySample(NamedTuple):
    """What one attempt has shown of a job's need for memory, and of its load."""

    identity: Identity
    run: Run
    load: Load | None = None


def add(db: Database, sample: MemorySample) -> None:
    job, arguments = _hashes(sample.identity)
    run = sample.run._replace(arguments=arguments)
    fields = {"job": job, "ended": time.time(), "load_figures": sample.load}
    db.insert("runs", fields | run._asdict())


def save_now(sample: MemorySample) -> None:
    """Writes a sample while its lease stands, so that the waiters which its end wakes see it."""
    with suppress(StoreError):  # The failure is reported when the job itself cannot be recorded.
        Store(timeout=5).write(lambda db: add(db, sample))


def of_job(db: Database, identity: Identity) -> tuple[list[Run], list[Run]]:
    """Returns the job's runs with these very arguments, and all its runs; the newest first."""

    def newest(column: str, value: str) -> list[Run]:
        # A store that only release 46dd17f has written has fewer columns.
        query = f"SELECT * FROM runs WHERE {column} = ? ORDER BY id DESC LIMIT ?"
        return [Run._make(map(row.get, Run._fields)) for row in db.select(query, value, _MOST_READ)]

    job, arguments = _hashes(identity)
    return newest("arguments", arguments), newest("job", job)


def load_of(db: Database, identity: Identity) -> Load | None:
    """Returns the highest of the job's latest loads, with these very arguments if there is one."""
    if not db.has_column("runs", "load_figures"):
        return None
    latest = _highest_load(db, identity, "load_figures IS NOT NULL")
    if latest is None or latest.seconds is not None:
        return latest
    # Most runs of a sweep are alone only in part. They must not hide what a whole run has shown.
    whole = _highest_load(db, identity, "load_figures NOT LIKE '%null]'")
    return whole.updated_by(latest) if whole else latest


def has_load_with_these_arguments(db: Database, identity: Identity) -> bool:
    _, arguments = _hashes(identity)
    return bool(_latest_loads(db, "arguments", arguments, "load_figures IS NOT NULL", 1))


def _highest_load(db: Database, identity: Identity, condition: str) -> Load | None:
    job, arguments = _hashes(identity)
    for column, value, recent in (("arguments", arguments, RECENT_SAME), ("job", job, RECENT_ANY)):
        if loads := _latest_loads(db, column, value, condition, recent):
            return max(loads, key=lambda load: load.share)
    return None


def _latest_loads(db: Database, column: str, value: str, condition: str, most: int) -> list[Load]:
    query = (
        f"SELECT load_figures FROM runs WHERE {column} = ? AND {condition} "
        "AND outcome != 'out_of_memory' ORDER BY id DESC LIMIT ?"
    )
    return [Load(*row["load_figures"]) for row in db.select(query, value, most)]


def _hashes(identity: Identity) -> list[str]:
    texts = ascii(identity.job), ascii(tuple(identity))
    return [hashlib.sha256(text.encode()).hexdigest()[:32] for text in texts]
