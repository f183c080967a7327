"""Our changes to the environment, so that they can be undone."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

MPS_PIPES = "CUDA_MPS_PIPE_DIRECTORY"

#: For each variable that we have set: the value before that, and ours.
_changes: dict[str, tuple[str | None, str | None]] = {}
#: Every variable that we have ever set.
touched: set[str] = set()


def change(settings: Mapping[str, str | None]) -> None:
    for name, value in settings.items():
        if sys.platform == "win32" and (name, value) == ("CUDA_VISIBLE_DEVICES", ""):
            value = "-1"  # Windows takes an empty value to mean unset, which shows every GPU.
        _changes[name] = (original(name), value)
        put(name, value)


def original(name: str) -> str | None:
    """The user's own value: from before our change, or what they have set since."""
    now = os.environ.get(name)
    before, ours = _changes.get(name, (now, now))
    return before if now == ours else now


def restore(*names: str) -> None:
    """Undo the changes to these variables, or to all."""
    for name in names or list(_changes):
        put(name, original(name))
        _changes.pop(name, None)


def snapshot() -> dict[str, tuple[str | None, str | None]]:
    return dict(_changes)


def revert(earlier: Mapping[str, tuple[str | None, str | None]]) -> None:
    """Undo the changes since a `snapshot`."""
    for name in list(_changes):
        if name not in earlier:
            restore(name)
        elif _changes[name] != earlier[name]:
            change({name: earlier[name][1]})


def mps_pipes() -> str:
    return os.environ.get(MPS_PIPES) or "/tmp/nvidia-mps"


def finds_mps() -> bool:
    """Whether CUDA may find an MPS daemon. One numbers the GPUs in its own way."""
    return os.path.exists(mps_pipes())


def outer() -> dict[str, str]:
    """The whole environment without our changes."""
    values = {name: original(name) for name in [*os.environ, *_changes]}
    return {name: value for name, value in values.items() if value is not None}


def put(name: str, value: str | None) -> None:
    touched.add(name)
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


if hasattr(os, "register_at_fork"):
    # What a child inherits is not its own change, and not for it to undo.
    os.register_at_fork(after_in_child=_changes.clear)
