"""Records our changes to the environment, so that they can be undone."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping


class Environment:
    def __init__(self) -> None:
        #: For each variable that we have set: the value before that, and then ours.
        self.changes: dict[str, tuple[str | None, ...]] = {}
        #: Every variable that we have ever set.
        self.touched: set[str] = set()

    def change(self, settings: Mapping[str, str | None]) -> None:
        """Set variables, and remember the user's values. A value of None unsets a variable."""
        for name, value in settings.items():
            if sys.platform == "win32" and (name, value) == ("CUDA_VISIBLE_DEVICES", ""):
                value = "-1"  # Windows takes an empty value to mean unset, which shows every GPU.
            before = self.original(name)
            # Until it is set, both values are ours, in case Ctrl-C comes in between.
            self.changes[name] = (before, value, os.environ.get(name))
            self.put(name, value)
            self.changes[name] = (before, value)

    def original(self, name: str) -> str | None:
        """Return the user's own value: that from before our change, or one set since."""
        now = os.environ.get(name)
        before, *ours = self.changes.get(name, (now, now))
        return before if now in ours else now

    def restore(self, *names: str) -> None:
        """Give these variables the user's own values again."""
        for name in names:
            self.put(name, self.original(name))
            self.changes.pop(name, None)

    def revert(self, earlier: Mapping[str, tuple[str | None, ...]]) -> None:
        """Go back to an earlier copy of `changes`."""
        for name in list(self.changes):
            if name not in earlier:
                self.restore(name)
            elif self.changes[name] != earlier[name]:
                self.change({name: earlier[name][1]})

    def without_changes(self) -> dict[str, str]:
        """Return the environment as it would be without our changes."""
        values = {name: self.original(name) for name in [*os.environ, *self.changes]}
        return {name: value for name, value in values.items() if value is not None}

    def put(self, name: str, value: str | None) -> None:
        """Set or unset a variable, without remembering its earlier value."""
        self.touched.add(name)
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
