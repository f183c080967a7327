"""Adding a sample to the usage file, and thinning the old ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from . import periods
from .periods import Period, Span
from .sample import GpuName, Holding, Sample

if TYPE_CHECKING:
    from sqlite3 import Connection

#: The tables of sums. Each has the column `period`, then these keys, and then these amounts.
_SUMS = {
    "readings": (("gpu",), ("seconds",)),
    "holdings": (("gpu", "user"), Holding._fields),
    "waits": (("user",), ("seconds",)),
}

_Rows = Sequence[Sequence[float]]


def record(db: Connection, sample: Sample, every: float) -> None:
    """Count the sample for the *every* seconds up to its time, but not for any that are counted."""
    query = (
        "SELECT id, start, end, sampled FROM periods WHERE start < ? ORDER BY start DESC LIMIT 1"
    )
    row = db.execute(query, (sample.time,)).fetchone()
    previous = Period(*row) if row else None
    has_new_period = False
    for span in periods.uncounted_spans(sample.time, every, previous):
        if previous and periods.continues(previous, span):
            period = _extend(db, previous, span)
        else:
            period, has_new_period = _begin(db, span), True
        _add_sample(db, period, sample, span.end - span.start)
    if has_new_period:
        thin(db, sample.time)


def thin(db: Connection, now: float) -> None:
    """Merge old periods, which changes no sum. What a wrong clock has put after *now* is left."""
    query = "SELECT id, start, end, sampled FROM periods WHERE start < ? ORDER BY start"
    for to_merge in (periods.hours_to_merge, periods.days_to_merge):
        for group in to_merge([Period(*row) for row in db.execute(query, (now,))]):
            _merge(db, group)


def _merge(db: Connection, group: Sequence[Period]) -> None:
    first, *others = group
    for other in others:
        for table in _SUMS:
            rows = db.execute(f"SELECT * FROM {table} WHERE period = ?", (other.id,))
            _add_rows(db, table, first.id, [row[1:] for row in rows])
            db.execute(f"DELETE FROM {table} WHERE period = ?", (other.id,))
        db.execute("DELETE FROM periods WHERE id = ?", (other.id,))
    values = group[-1].end, sum(period.sampled for period in group), first.id
    db.execute("UPDATE periods SET end = ?, sampled = ? WHERE id = ?", values)


def _begin(db: Connection, span: Span) -> int:
    query = "INSERT INTO periods (start, end, sampled) VALUES (?, ?, ?)"
    return db.execute(query, (*span, span.end - span.start)).lastrowid or 0


def _extend(db: Connection, period: Period, span: Span) -> int:
    query = "UPDATE periods SET end = ?, sampled = sampled + ? WHERE id = ?"
    db.execute(query, (span.end, span.end - span.start, period.id))
    return period.id


def _add_sample(db: Connection, period: int, sample: Sample, seconds: float) -> None:
    readings, holdings = [], []
    for gpu, by_user in sample.gpus.items():
        gpu_id = _gpu_id(db, gpu)
        readings.append((gpu_id, 0 if by_user is None else seconds))
        for user, holding in (by_user or {}).items():
            holdings.append((gpu_id, _user_id(db, user), *holding.times(seconds)))
    _add_rows(db, "readings", period, readings)
    _add_rows(db, "holdings", period, holdings)
    _add_rows(db, "waits", period, [(_user_id(db, user), seconds) for user in sample.waiting])


def _add_rows(db: Connection, table: str, period: int, rows: _Rows) -> None:
    """Add the amounts in *rows* to those that the period has under the same keys."""
    keys, amounts = _SUMS[table]
    placeholders = ", ".join("?" for _ in ("period", *keys, *amounts))
    sums = ", ".join(f"{name} = {name} + excluded.{name}" for name in amounts)
    db.executemany(
        f"INSERT INTO {table} VALUES ({placeholders}) "
        f"ON CONFLICT (period, {', '.join(keys)}) DO UPDATE SET {sums}",
        [(period, *row) for row in rows],
    )


def _gpu_id(db: Connection, gpu: GpuName) -> int:
    """A GPU is known by its UUID, since its index can change with a reboot."""
    db.execute(
        "INSERT INTO gpus (number, uuid, name) VALUES (?, ?, ?) "
        "ON CONFLICT (uuid) DO UPDATE SET number = excluded.number, name = excluded.name",
        gpu,
    )
    return int(db.execute("SELECT id FROM gpus WHERE uuid = ?", (gpu.uuid,)).fetchone()[0])


def _user_id(db: Connection, user: str) -> int:
    db.execute("INSERT OR IGNORE INTO users (name) VALUES (?)", (user,))
    return int(db.execute("SELECT id FROM users WHERE name = ?", (user,)).fetchone()[0])
