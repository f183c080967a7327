"""What a cluster and its agents tell each other: one line of JSON for each message.

An agent begins with "hello", gets "settings", and answers "ready" or "refused". After that it gets
"queue", "start" and "stop" for a named worker, and sends "granted", "timed out", "failed" and
"ended".
"""

import json
import sys
from collections.abc import Mapping
from importlib import metadata
from typing import Any, NamedTuple

import gpusession

#: Seconds between a cluster's heartbeats, and the silence after which an agent ends its workers.
HEARTBEAT, LONGEST_SILENCE = 2, 30
#: It tells a message from what a login script prints.
_MARK = b"gpusession-dask "

Message = dict[str, Any]


class Settings(NamedTuple):
    """What all workers of a cluster share. It holds the key, and so travels only in pipes."""

    scheduler: str
    certificate: str
    key: str
    #: Those of `gpusession run`.
    options: Mapping[str, Any]
    #: The client's working folder, and the folders from which it imports the user's modules.
    folder: str | None
    import_paths: list[str]
    #: The address by which this host reaches the scheduler. The agent fills it in.
    address: str = ""


def encode(op: str, **fields: object) -> bytes:
    return _MARK + json.dumps({"op": op, **fields}).encode() + b"\n"


def decode(line: bytes) -> Message | None:
    """Returns None if the line is not a whole message."""
    _, mark, text = line.partition(_MARK)
    return json.loads(text) if mark and text.endswith(b"\n") else None


def versions() -> dict[str, str]:
    """Returns the versions that must be the same everywhere, since pickled code travels."""
    found = {"Python": "{}.{}".format(*sys.version_info), "gpusession": gpusession.__version__}
    return found | {name: metadata.version(name) for name in ("cloudpickle", "dask", "distributed")}
