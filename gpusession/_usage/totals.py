"""Adding up what the usage file holds for a stretch of time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from .sample import GpuName, Holding

if TYPE_CHECKING:
    from sqlite3 import Connection

#: The periods that reach into the stretch, each with the share of it that lies inside. No period is
#: as long as two days, so the index finds the first of them.
_CHOSEN = """
WITH chosen AS (
    SELECT id, sampled, (min(end, :until) - max(start, :since)) / (end - start) AS share
    FROM periods WHERE start > :since - 172800 AND start < :until AND end > :since
    LIMIT -1 -- This has each share worked out once, and not again for every row that it joins.
)
"""


class Totals(NamedTuple):
    """Times are in seconds, and holdings in GPU-seconds."""

    since: float
    until: float
    sampled: float
    #: For how long each GPU has answered.
    readings: dict[GpuName, float]
    holdings: dict[tuple[GpuName, str], Holding]
    waits: dict[str, float]


def first_time(db: Connection) -> float | None:
    """Return when the oldest period starts, or None if there is none."""
    first: float | None = db.execute("SELECT min(start) FROM periods").fetchone()[0]
    return first


def totals_between(db: Connection, since: float, until: float) -> Totals:
    """A period that lies only partly in the stretch counts in proportion."""

    def select(query: str) -> list[Any]:
        return db.execute(_CHOSEN + query, {"since": since, "until": until}).fetchall()

    def sums(table: str, keys: str, *amounts: str) -> list[Any]:
        columns = ", ".join(f"total({amount} * share)" for amount in amounts)
        joined = f"chosen CROSS JOIN {table} ON period = id"
        return select(f"SELECT {keys}, {columns} FROM {joined} GROUP BY {keys}")

    gpus = {
        id: GpuName(*rest) for id, *rest in db.execute("SELECT id, number, uuid, name FROM gpus")
    }
    users = dict(db.execute("SELECT id, name FROM users"))
    [(sampled,)] = select("SELECT total(sampled * share) FROM chosen")
    return Totals(
        since,
        until,
        sampled,
        readings={gpus[gpu]: seconds for gpu, seconds in sums("readings", "gpu", "seconds")},
        holdings={
            (gpus[gpu], users[user]): Holding(*amounts)
            for gpu, user, *amounts in sums("holdings", "gpu, user", *Holding._fields)
        },
        waits={users[user]: seconds for user, seconds in sums("waits", "user", "seconds")},
    )
