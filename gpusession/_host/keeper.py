"""The thread that looks after a lease once a second."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from . import console
from .threads import Background

_PERIOD = 1.0


class _Keeper:
    def __init__(self, task: Callable[[], None]) -> None:
        self._task = task
        # It outlasts the thread, or a program that forks often would never be looked after.
        self._due = time.monotonic() + _PERIOD
        self._woken = threading.Event()
        self._complaints: set[str] = set()
        self.thread = Background("gpusession", self._step, self._woken.set)

    def _step(self) -> None:
        if self._woken.wait(max(0.0, self._due - time.monotonic())):
            self._woken.clear()
            return
        self._due = time.monotonic() + _PERIOD
        try:
            self._task()
        except Exception as error:  # Nobody could catch it here, and the next round may work.
            if str(error) not in self._complaints:
                self._complaints.add(str(error))
                console.say(str(error).removeprefix("gpusession: "))


_keepers: list[_Keeper] = []


def keep(task: Callable[[], None] | None) -> None:
    """Run *task* from now on, in place of any earlier one."""
    while _keepers:
        _keepers[0].thread.stop()
        _keepers.pop(0)
    if task:
        _keepers.append(_Keeper(task))
        _keepers[0].thread.start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keepers.clear)
