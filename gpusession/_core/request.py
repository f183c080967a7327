"""The arguments of ``acquire``, checked before anything is touched."""

import math
import numbers
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ..errors import InvalidRequestError
from .durations import parse_duration
from .sizes import Size, is_auto, parse_floor, parse_mem
from .text import LONGEST_LABEL

_BACKEND_ALIASES = {"pytorch": "torch", "tf": "tensorflow"}


class Identity(NamedTuple):
    """What a job is known by from one run to the next."""

    job: str
    arguments: str


class Request(NamedTuple):
    """The checked arguments of one claim."""

    #: None if `mem` was not given. That usually means a whole GPU, but not in a live session or
    #: under a scheduler.
    size: Size | None
    count: int  # type: ignore[assignment]
    growth: bool
    #: Seconds. None if it was not given, which usually means no limit.
    timeout: float | None
    devices: tuple[int | str, ...] | None
    #: Each named framework's part of the cap. The parts add up to 1.
    backends: Mapping[str, float]
    label: str | None
    policy: str
    cpu_fallback: bool
    mps: bool
    #: Whether it waits behind every normal request.
    low: bool = False
    #: Parts of GPUs' names, in order of preference.
    models: tuple[str, ...] = ()
    #: Whether the size is to come from the job's history.
    auto: bool = False
    #: The size that such a job starts from, and never goes below.
    floor: Size | None = None
    #: The seconds after which its launcher ends it, which a reservation to come has to know.
    max_time: float = math.inf
    #: Whether it was accepted earlier, and so waits if the house rules no longer allow it.
    was_accepted: bool = False
    #: The job, where a launcher knows it better than the claiming process does.
    identity: Identity | None = None
    #: For another attempt, the budget with which the last one ran out of memory.
    too_little: int = 0
    #: The ledger entry of a process that will keep it until this request has been served.
    owner: str | None = None
    #: Frameworks that another process is known to be about to run under this lease.
    builds: tuple[dict[str, Any], ...] = ()
    #: Whether the job leaves by itself when its room is wanted, and is never parked or paused.
    gives_way_itself: bool = False


def describe(size: Size, count: int) -> str:
    """Put a size on *count* GPUs into words."""
    if count == 1:
        return str(size)
    if size.whole:
        return f"{count} whole GPUs"
    return f"{str(size).removesuffix(' of a GPU')} on each of {count} GPUs"


def parse_request(
    mem: object = None,
    *,
    frameworks: Collection[str] = (),
    count: object = 1,
    growth: object = True,
    timeout: object = None,
    devices: object = None,
    backend: object = None,
    label: object = None,
    policy: object = "spread",
    fallback: object = None,
    mps: object = False,
    priority: object = "normal",
    model: object = None,
) -> Request:
    """Check each argument, and raise `InvalidRequestError` for the first that is not valid."""
    if label is not None and not isinstance(label, str):
        raise _refusal("label", label, "Give text, or None.")
    if policy not in ("spread", "pack"):
        raise _refusal(
            "policy", policy, "Give 'spread' (the emptiest GPU) or 'pack' (the fullest)."
        )
    if fallback not in (None, "cpu"):
        raise _refusal("fallback", fallback, "Give 'cpu', or None to fail where there is no GPU.")
    if priority not in ("normal", "low"):
        raise _refusal("priority", priority, "Give 'normal', or 'low' to let all others go first.")
    return Request(
        size=None if mem is None or is_auto(mem) else parse_mem(mem),
        count=parse_count("count", count),
        growth=_flag("growth", growth),
        timeout=None if timeout is None else parse_duration("timeout", timeout),
        devices=_devices(devices),
        backends=_backends(backend, frameworks),
        label=label[:LONGEST_LABEL] if label else None,
        policy=str(policy),
        cpu_fallback=fallback == "cpu",
        mps=_flag("mps", mps),
        low=priority == "low",
        models=_models(model),
        auto=is_auto(mem),
        floor=parse_floor(mem),
    )


def parse_max_time(value: object) -> float:
    """Return a time limit in seconds, which is infinite for None."""
    seconds = math.inf if value is None else parse_duration("max_time", value)
    if seconds == 0:
        raise _refusal("max_time", value, "Give more than 0, or leave it out for no limit.")
    return seconds


def parse_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise _refusal(name, value, "Give a whole number, 1 or more.")
    return int(value)


def _number(value: object) -> float:
    """Convert to a float. What is not a number gives NaN, which fails every comparison."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return math.nan
    return float(value)


def _flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise _refusal(name, value, "Give True or False.")
    return bool(value)


def _devices(devices: object) -> tuple[int | str, ...] | None:
    if devices is None:
        return None
    forms = "Give indices as nvidia-smi prints them, or UUIDs: [0, 1], '0,1' or 'GPU-1a2b'."
    items: Iterable[object]
    if isinstance(devices, str):
        items = devices.replace(",", " ").split()
    elif isinstance(devices, Iterable) and not isinstance(devices, (bytes, Mapping)):
        items = devices
    else:
        items = [devices]
    parsed: list[int | str] = []
    for item in items:
        text = str(item).strip() if isinstance(item, (str, numbers.Integral)) else ""
        if re.fullmatch("[0-9]{1,9}", text):
            parsed.append(int(text))
        elif re.fullmatch(r"(?i)(GPU|MIG)-\S+", text):
            parsed.append(text)
        else:
            raise InvalidRequestError(f"devices={devices!r}: {item!r} names no GPU.", fix=forms)
    if not parsed:
        raise InvalidRequestError(f"devices={devices!r} is empty.", fix=f"{forms} None means any.")
    return tuple(dict.fromkeys(parsed))


def _models(model: object) -> tuple[str, ...]:
    if model is None:
        return ()
    from .models import parse_models  # Most claims name no model.

    return parse_models(model)


def _backends(backend: object, frameworks: Collection[str]) -> dict[str, float]:
    if backend is None:
        return {}
    forms = f"Give one of {', '.join(frameworks)}, or a split such as {{'torch': 3, 'cupy': 1}}."
    split = {backend: 1} if isinstance(backend, str) else backend
    if not isinstance(split, Mapping) or not split:
        raise _refusal("backend", backend, forms)
    weights: dict[str, float] = {}
    for written, weight in split.items():
        name = str(written).strip().lower()
        name = _BACKEND_ALIASES.get(name, name)
        if name == "keras":
            raise _refusal("backend", backend, f"Name the framework that Keras runs on. {forms}")
        if name not in frameworks or name in weights:
            raise _refusal("backend", backend, forms)
        weights[name] = _number(weight)
        if not 0 < weights[name] < math.inf:
            raise _refusal("backend", backend, f"The weight of {name} must be a positive number.")
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}


def _refusal(name: str, value: object, fix: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name}={value!r} is not valid.", fix=fix)
