"""The ledger's format: entry names, and the JSON beside them. See docs/ledger.md.

Anyone on the machine can write these, so nothing read here is trusted to have its type or range.
"""

import functools
import json
import re
import zlib
from typing import Any, NamedTuple, TypeVar

from .._core.model import Holder, Lease, Limit, Load, Offer, Parked, Part, Waiter, Want
from .._core.sizes import Size
from .._core.text import inert

VERSION = 1
LARGEST_RECORD = 64 * 1024

_NAME = re.compile(r"(lease|wait|gone)\.([0-9a-f]{16})\.(all|[0-9a-f]{8}(?:-[0-9a-f]{8})*)(\..*)?")
_MOST_KEYS = 16  # File names end at 255 bytes, and whole paths on Windows at 260.

T = TypeVar("T")


class Name(NamedTuple):
    """The parts of an entry's file name."""

    kind: str
    id: str
    keys: str

    def __str__(self) -> str:
        return f"{self.kind}.{self.id}.{self.keys}"

    def covers(self, uuid: str) -> bool:
        return self.keys == "all" or key(uuid) in self.keys


def key(uuid: str) -> str:
    return f"{zlib.crc32(uuid.encode()):08x}"


def name_of(entry: Lease | Waiter) -> Name:
    if isinstance(entry, Waiter):
        return Name("wait", entry.id, _keys(_listed_gpus(entry)))
    return Name("lease", entry.id, _keys(tuple(entry.parts)))


def _listed_gpus(waiter: Waiter) -> tuple[str, ...]:
    """Return the GPUs that an earlier release is to think it waits for."""
    return waiter.want.gpus if waiter.is_held_back else waiter.open_gpus


@functools.lru_cache(maxsize=256)  # Most waiters would take the same GPUs.
def _keys(uuids: tuple[str, ...]) -> str:
    return "-".join(map(key, uuids)) if len(uuids) <= _MOST_KEYS else "all"


def is_id(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{16}", text) is not None


def parse_name(text: str) -> Name | None:
    match = _NAME.fullmatch(text)
    return Name(match[1], match[2], match[3]) if match else None


def encode(entry: Lease | Waiter) -> bytes:
    assert entry.holder is not None
    record: dict[str, object] = {"version": VERSION, **entry.holder._asdict()}
    if isinstance(entry, Lease):
        size, limits = entry.size, entry.limits
        record |= {
            "gpus": {uuid: part._asdict() for uuid, part in entry.parts.items()},
            "since": entry.since,
            "granted": entry.granted,
            "parent": entry.parent,
            "idle": entry.released,
            "idle_after": entry.idle_after,
            "watcher": entry.watcher,
            "low": entry.low,
            "server": entry.server,
            "auto": entry.auto,
            "load": entry.load,
            "guessed_load": entry.guessed_load,
            "working": entry.working,
            "parkable": entry.parkable,
            "ruled": not entry.is_unruled,
        }
        if entry.parked:  # In these terms every release sees its room as free.
            empty = {u: p._replace(budget=0, held=0)._asdict() for u, p in entry.parts.items()}
            record |= {"idle": True, "gpus": empty, "parked": entry.parked._asdict()}
    else:
        # An earlier release keeps only as much room for it as it waits for.
        size, limits = entry.want.awaited, entry.want.limits
        record |= {name: value for name, value in entry.want._asdict().items() if name != "size"}
        # Release 8493615 would keep room for a low waiter that is itself giving way, which is a
        # deadlock, and for one that is at its limit. It passes a record with no "arrival".
        record[_arrival_key(entry)] = entry.arrival
        if entry.barred:
            shown = _listed_gpus(entry)
            record |= {"gpus": shown, "all_gpus": entry.want.gpus, "barred": entry.barred}
            record["sees_rules"] = entry.sees_rules
        if entry.want.least:
            record["preferred"] = _size_fields(entry.want.size)
    record["limits"] = [
        {"gpu": limit.uuid, "of": limit.of, "pooled": limit.pooled, **_size_fields(limit.size)}
        for limit in limits
    ]
    return json.dumps(record | _size_fields(size)).encode()


def decode(name: Name, data: bytes) -> Lease | Waiter | None:
    """Read a record. Returns None for one that is damaged, oversized or of a later version."""
    if len(data) > LARGEST_RECORD:
        return None
    try:
        record = json.loads(data)
        if _typed(record["version"], int) != VERSION:
            return None
        entry = _waiter(name.id, record) if name.kind == "wait" else _lease(name.id, record)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    return entry if name_of(entry).keys == name.keys else None


def offer_file(lease_id: str) -> str:
    """Name the file that holds a lease's offer to be parked.

    It is apart from the record, since a task's launcher writes it and the task writes the record.
    """
    return f"{lease_id}.park"


def pause_file(lease_id: str) -> str:
    """Name the file that says for whom a lease is paused. Its launcher writes that too."""
    return f"{lease_id}.pause"


def encode_offer(offer: Offer) -> bytes:
    return f"{offer.when} {offer.moving}".encode()


def decode_offer(data: bytes) -> Offer | None:
    match = re.fullmatch(rb"(later|now|leaving) ([0-9]{1,18})", data)
    return Offer(match[1].decode(), int(match[2])) if match else None


def _lease(id: str, record: Any) -> Lease:
    parts = {
        uuid: Part(
            _count(part["budget"]),
            _count(part["held"]),
            None if part["outsiders"] is None else _count(part["outsiders"]),
            _time(part["measured"]),
        )
        for uuid, part in record["gpus"].items()
    }
    parked = record.get("parked") or None
    return Lease(
        id,
        _holder(record),
        parts,
        _size(record),
        since=_time(record["since"]),
        granted=_time(record["granted"]),
        parent=_text(record["parent"]),
        low=_typed(record.get("low", False), bool),
        released=_typed(record["idle"], bool),
        idle_after=None if record.get("idle_after") is None else _time(record["idle_after"]),
        watcher=None if record.get("watcher") is None else _count(record["watcher"]),
        parked=parked and Parked(_time(parked["since"]), _count(parked["budget"])),
        limits=_limits(record),
        server=_text(record.get("server")),
        auto=_typed(record.get("auto", False), bool),
        load=_load(record.get("load")),
        guessed_load=_load(record.get("guessed_load")),
        working=None if record.get("working") is None else _typed(record["working"], bool),
        parkable=_typed(record.get("parkable", False), bool),
        is_unruled=not _typed(record.get("ruled", False), bool),
    )


def _waiter(id: str, record: Any) -> Waiter:
    want = Want(
        _size(record.get("preferred", record)),
        count=max(1, _count(record["count"])),
        gpus=_uuids(record.get("all_gpus", record["gpus"])),
        policy=_typed(record["policy"], str),
        parent=_text(record["parent"]),
        replaces=_text(record["replaces"]),
        owner=_text(record["owner"]),
        mps=_typed(record["mps"], bool),
        low="low_arrival" in record or _typed(record.get("low", False), bool),
        returning=_typed(record.get("returning", False), bool),
        preferences=tuple(map(_count, record.get("preferences", ()))),
        limits=_limits(record),
        server=_text(record.get("server")),
        slack=_count(record.get("slack", 0)),
        least=_count(record.get("least", 0)),
        waits_for_leases=_typed(record.get("waits_for_leases", False), bool),
        auto=_typed(record.get("auto", False), bool),
        load=_load(record.get("load")),
        guessed_load=_load(record.get("guessed_load")),
        seen_working=_uuids(record.get("seen_working", [])),
        parkable=_typed(record.get("parkable", False), bool),
        max_time=None if record.get("max_time") is None else _time(record["max_time"]),
    )
    barred = _uuids(record.get("barred", []))
    sees_rules = _typed(record.get("sees_rules", False), bool)
    waiter = Waiter(id, _holder(record), want, 0, 0, barred=barred, sees_rules=sees_rules)
    arrival = _count(record[_arrival_key(waiter)])
    return waiter._replace(arrival=arrival, turn=arrival)


def _arrival_key(waiter: Waiter) -> str:
    if waiter.is_held_back:  # This is the one key for every rule that no earlier release knows.
        return "held_arrival"
    if waiter.want.low:
        return "low_arrival"
    return "limited_arrival" if waiter.want.limits else "arrival"


def _load(value: Any) -> Load | None:
    if value is None:
        return None
    share, while_working, seconds = value
    if not (0 <= share <= 1 and 0 <= while_working <= 1):
        raise ValueError(value)
    return Load(share, while_working, None if seconds is None else _time(seconds))


def _uuids(value: object) -> tuple[str, ...]:
    uuids = tuple(dict.fromkeys(_typed(value, list)))
    if not set(map(type, uuids)) <= {str}:
        raise TypeError(value)
    return uuids


def _limits(record: Any) -> tuple[Limit, ...]:
    return tuple(map(_limit, record.get("limits", ())))


def _limit(record: Any) -> Limit:
    of = inert(_typed(record["of"], str))
    return Limit(_typed(record["gpu"], str), _size(record), of, _typed(record["pooled"], bool))


def _size_fields(size: Size) -> dict[str, float | None]:
    return {"share": size.share, "bytes": size.nbytes}


def _holder(record: Any) -> Holder:
    return Holder(
        _count(record["pid"]),
        inert(_typed(record["user"], str)),
        _count(record["uid"]),
        _typed(record["on_host"], bool),
        _text(record["label"]),
    )


def _size(record: Any) -> Size:
    share, nbytes = record["share"], record["bytes"]
    if share is not None and not 0 < share <= 1:
        raise ValueError(share)
    return Size(share, None if nbytes is None else _count(nbytes))


def _typed(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(value)
    return value


def _text(value: object) -> str | None:
    return None if value is None else inert(_typed(value, str))


def _count(value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(value)
    return value


def _time(value: Any) -> float:
    if not 0 <= value < 2**40:
        raise ValueError(value)
    return float(value)
