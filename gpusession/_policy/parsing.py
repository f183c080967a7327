"""Checking what a policy file says. Each mistake is named with its key."""

import datetime
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from .._core.policy import Policy, Reservation
from .._core.text import inert


class Mistake(Exception):
    pass


def parse(document: Mapping[str, Any]) -> Policy:
    _check_keys(document, ("limit", "reserve"), "The file")
    limit, reservations = document.get("limit", {}), document.get("reserve", [])
    if not isinstance(limit, dict):
        raise Mistake("`limit` must be a table, as in [limit] and then gpus = 2")
    if not isinstance(reservations, list) or not all(isinstance(r, dict) for r in reservations):
        raise Mistake("`reserve` must have double brackets, as in [[reserve]]")
    _check_keys(limit, ("gpus", "users"), "[limit]")
    users = limit.get("users", {})
    if not isinstance(users, dict):
        raise Mistake("`limit.users` must give a number for each name, as in { NAME = 4 }")
    return Policy(
        _amount(limit.get("gpus", math.inf), "limit.gpus"),
        {name: _amount(value, f"limit.users.{name}") for name, value in users.items()},
        tuple(
            _reservation(table, f"[[reserve]] number {number}")
            for number, table in enumerate(reservations, 1)
        ),
    )


def _check_keys(table: Mapping[str, Any], known: Collection[str], where: str) -> None:
    for key in table:
        if key not in known:
            raise Mistake(f"{where} has the unknown key `{key}`. It may have: {', '.join(known)}")


def _amount(value: object, key: str) -> float:
    if isinstance(value, dict):
        raise Mistake(f"`{key}` is a table. Put a name that has a dot in quotes")
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not value >= 0:
        raise Mistake(f"`{key}` is {value!r}. Give a number of GPUs, such as 2 or 0.5")
    return math.inf if value > 2**32 else float(value)


def _reservation(table: Mapping[str, Any], where: str) -> Reservation:
    _check_keys(table, ("gpus", "users", "start", "end", "reason"), where)
    gpus = [_gpu(gpu, where) for gpu in _as_list(table.get("gpus", []))]
    if not gpus:
        raise Mistake(f"{where} needs `gpus`, as in gpus = [3]")
    users = _as_list(table.get("users", []))
    if "users" in table and not (users and all(isinstance(user, str) and user for user in users)):
        raise Mistake(
            f"`users` of {where} must be a list of names. Leave it out to take the GPUs out of "
            "service"
        )
    start = _time(table["start"], f"`start` of {where}") if "start" in table else -math.inf
    end = _time(table["end"], f"`end` of {where}", is_end=True) if "end" in table else math.inf
    if end <= start:
        raise Mistake(f"`end` of {where} is not after its `start`")
    reason = table.get("reason", "")
    if not isinstance(reason, str):
        raise Mistake(f"`reason` of {where} must be text in quotes")
    return Reservation(tuple(gpus), tuple(map(inert, users)), start, end, inert(reason))


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _gpu(value: object, where: str) -> int | str:
    text = str(value).strip().lower() if isinstance(value, (int, str)) else ""
    if re.fullmatch("[0-9]{1,9}", text):
        return int(text)
    if re.fullmatch(r"(gpu|mig)-[\w-]+", text):
        return text
    raise Mistake(f'`gpus` of {where} has {value!r}. Give an index, or a UUID such as "GPU-1a2b"')


def _time(value: object, key: str, *, is_end: bool = False) -> float:
    if not isinstance(value, datetime.date):
        raise Mistake(f"{key} must be like 2027-01-20 or 2027-01-20T09:00:00, with no quotes")
    try:
        if isinstance(value, datetime.datetime):
            return value.astimezone().timestamp()
        day = value + datetime.timedelta(days=1) if is_end else value
        return datetime.datetime.combine(day, datetime.time()).timestamp()
    except (OverflowError, ValueError, OSError):
        raise Mistake(f"{key} is too far away. Leave it out for no limit") from None
