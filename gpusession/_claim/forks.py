"""The claim's fork hook. ``import gpusession`` registers it, so this imports next to nothing."""

from __future__ import annotations

import os
from _thread import RLock

from .._caps import driver

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol

    class Owner(Protocol):
        def before_fork(self) -> None: ...
        def after_fork(self, *, in_child: bool) -> None: ...


class ForkHook:
    """Notes whether CUDA had started before a fork, and tells the process's state of the fork."""

    def __init__(self) -> None:
        #: Whether an ancestor forked us after it had started CUDA, which can then never work here.
        self.forked_after_cuda = False
        self._cuda_started = False
        self._owner: Owner | None = None
        self._lock = RLock()  # Held across a fork, so that no owner is told only of its end.

    def serve(self, owner: Owner) -> None:
        with self._lock:
            self._owner = owner

    def before(self) -> None:
        self._lock.acquire()
        # In the child the driver claims not to have started, and yet refuses to start.
        self._cuda_started = driver.started()
        if self._owner:
            self._owner.before_fork()

    def after(self, *, in_child: bool) -> None:
        """Finish a fork. Its locks may be free, as Python forks even if Ctrl-C ended `before`."""
        try:
            self.forked_after_cuda |= in_child and self._cuda_started
            if self._owner:
                self._owner.after_fork(in_child=in_child)
        finally:
            release_if_held(self._lock)


def release_if_held(lock: RLock) -> None:
    if lock._is_owned():  # type: ignore[attr-defined]
        lock.release()


HOOK = ForkHook()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=HOOK.before,
        after_in_parent=lambda: HOOK.after(in_child=False),
        after_in_child=lambda: HOOK.after(in_child=True),
    )
