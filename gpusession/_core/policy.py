"""What an administrator's policy file says. `house_rules` applies it."""

import datetime
import math
from collections.abc import Mapping
from typing import NamedTuple


class Reservation(NamedTuple):
    #: Indices, and UUIDs or their beginnings in lower case.
    gpus: tuple[int | str, ...]
    #: With nobody, the GPUs are out of service.
    users: tuple[str, ...] = ()
    #: Unix times.
    start: float = -math.inf
    end: float = math.inf
    reason: str = ""

    def __str__(self) -> str:
        text = f"reserved for {', '.join(self.users)}" if self.users else "out of service"
        if self.reason:
            text += f" ({self.reason})"
        if self.end == math.inf:
            return f"{text}, with no end set"
        return f"{text} until {show_time(self.end)}"


class Policy(NamedTuple):
    #: In GPUs' worth of memory: for each user, and for some users by name.
    limit: float = math.inf
    limits: Mapping[str, float] = {}
    reservations: tuple[Reservation, ...] = ()

    def limit_of(self, user: str) -> float:
        return self.limits.get(user, self.limit)


def show_time(unix_time: float) -> str:
    return datetime.datetime.fromtimestamp(unix_time).strftime("%Y-%m-%d %H:%M")


def show_gpus(worth: float) -> str:
    return "1 GPU" if round(worth, 2) == 1 else f"{round(worth, 2):g} GPUs"
