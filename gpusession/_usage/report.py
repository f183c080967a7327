"""The report of `gpusession usage`: hours by user and by GPU."""

import time
from collections import defaultdict
from typing import Any, NamedTuple

from .._core.text import Table
from .sample import GpuName, Holding
from .totals import Totals

_HOUR = 3600


class UserUsage(NamedTuple):
    user: str
    gpu_hours: float
    idle_gpu_hours: float
    unleased_gpu_hours: float
    #: The share of the budgets that was used, or None if no use could be measured.
    memory_used: float | None
    waited_hours: float


class GpuUsage(NamedTuple):
    index: int  # type: ignore[assignment]
    uuid: str
    name: str
    gpu_hours: float
    idle_gpu_hours: float
    unleased_gpu_hours: float
    memory_used: float | None
    free_gpu_hours: float
    sampled_hours: float
    unknown_hours: float


class Report(NamedTuple):
    since: float
    until: float
    sampled_hours: float
    unknown_hours: float
    #: Whoever has held most comes first.
    users: list[UserUsage]
    gpus: list[GpuUsage]

    def to_dict(self) -> dict[str, Any]:
        users, gpus = [user._asdict() for user in self.users], [gpu._asdict() for gpu in self.gpus]
        return self._asdict() | {"users": users, "gpus": gpus}

    def holders(self) -> list[str]:
        """Return the users who have done more than wait."""
        return [user.user for user in self.users if user.gpu_hours or user.unleased_gpu_hours]

    def summary(self) -> str:
        return (
            f"From {show_time(self.since)} to {show_time(self.until)}: "
            f"{_hours(self.sampled_hours)} hours sampled, {_hours(self.unknown_hours)} unknown."
        )

    def tables(self) -> list[Table]:
        return [table for table in (self._user_table(), self._gpu_table()) if table.rows]

    def _user_table(self) -> Table:
        rows = [(user.user, *_held_cells(user), _hours(user.waited_hours)) for user in self.users]
        headings = "user", "leased", "of it idle", "unleased", "memory used", "hours waited"
        return Table("GPU-hours by user", headings, rows)

    def _gpu_table(self) -> Table:
        rows = [
            (
                gpu_title(gpu),
                *_held_cells(gpu),
                _hours(gpu.free_gpu_hours),
                _hours(gpu.unknown_hours),
            )
            for gpu in self.gpus
        ]
        headings = "GPU", "leased", "of it idle", "unleased", "memory used", "free", "unknown"
        return Table("GPU-hours by GPU", headings, rows)


def report_of(totals: Totals) -> Report:
    by_user: defaultdict[str, Holding] = defaultdict(Holding)
    by_gpu: defaultdict[GpuName, Holding] = defaultdict(Holding)
    for (gpu, user), holding in totals.holdings.items():
        by_user[user] = by_user[user].plus(holding)
        by_gpu[gpu] = by_gpu[gpu].plus(holding)
    users = [
        UserUsage(user, *_held(by_user[user]), _in_hours(totals.waits.get(user, 0)))
        for user in {*by_user, *totals.waits}
    ]
    users.sort(key=lambda user: (-user.gpu_hours - user.unleased_gpu_hours, user.user))
    length = totals.until - totals.since
    gpus = [_gpu(gpu, by_gpu[gpu], totals.readings[gpu], length) for gpu in _listed_gpus(totals)]
    sampled, unknown = _in_hours(totals.sampled), _in_hours(length - totals.sampled)
    return Report(totals.since, totals.until, sampled, unknown, users, gpus)


def gpu_title(gpu: GpuUsage) -> str:
    """The slices of a GPU in MIG mode share its index."""
    return f"{gpu.index} ({gpu.uuid[:12]})" if gpu.uuid.startswith("MIG-") else str(gpu.index)


def show_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def _listed_gpus(totals: Totals) -> list[GpuName]:
    """A lost GPU does not tell its UUID, so it looks like another card. It is listed only once."""
    answered = {gpu.index for gpu, seconds in totals.readings.items() if seconds}
    return sorted(g for g, seconds in totals.readings.items() if seconds or g.index not in answered)


def _gpu(gpu: GpuName, holding: Holding, seconds: float, length: float) -> GpuUsage:
    return GpuUsage(
        gpu.index,
        gpu.uuid,
        gpu.name,
        *_held(holding),
        free_gpu_hours=_in_hours(seconds - holding.leased - holding.unleased),
        sampled_hours=_in_hours(seconds),
        unknown_hours=_in_hours(length - seconds),
    )


def _held(holding: Holding) -> tuple[float, float, float, float | None]:
    used = round(holding.used / holding.measured, 6) if holding.measured else None
    return _in_hours(holding.leased), _in_hours(holding.idle), _in_hours(holding.unleased), used


def _in_hours(seconds: float) -> float:
    """The rounding hides the errors that sums of floats gather."""
    return round(max(0.0, seconds) / _HOUR, 9)


def _held_cells(usage: UserUsage | GpuUsage) -> list[str]:
    hours = usage.gpu_hours, usage.idle_gpu_hours, usage.unleased_gpu_hours
    return [*map(_hours, hours), "" if usage.memory_used is None else f"{usage.memory_used:.0%}"]


def _hours(hours: float) -> str:
    if hours == 0:
        return "0"
    return "<0.1" if hours < 0.05 else f"{hours:,.1f}"
