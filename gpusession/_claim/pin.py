"""What is in force in this process and for its children, and how to take it back."""

import os
import pkgutil
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _schedulers
from .._caps import console, driver
from .._caps.caps import Caps, Plan
from .._caps.import_hook import ImportHook, real_module

if TYPE_CHECKING:
    from .._gpu import mps

#: Children find the lease that they inherit here.
LEASE_VARIABLE = "GPUSESSION_LEASE"
_FORKSERVER = "multiprocessing.forkserver"


class Earlier(NamedTuple):
    """What was in force at some time."""

    changes: Mapping[str, tuple[str | None, ...]]
    plan: Plan | None


NOTHING = Earlier({}, None)


class Pin:
    def __init__(self) -> None:
        self.caps = Caps()
        self.environment = self.caps.environment
        self.mps: mps.Client | None = None
        self._forkserver_hook = ImportHook({_FORKSERVER: self._tell_forkserver})

    @property
    def descriptors(self) -> list[int]:
        """Whoever has these keeps our MPS daemon running."""
        return [self.mps.lock.fd] if self.mps and self.mps.lock and self.mps.lock.fd >= 0 else []

    def snapshot(self) -> Earlier:
        return Earlier(dict(self.environment.changes), self.caps.plan)

    def pass_on(self, lease_id: str) -> None:
        """Children that start from now on are under this lease."""
        self.environment.change({LEASE_VARIABLE: lease_id, **_schedulers.settings()})
        self._tell_pools(live=True)

    def take_over(self) -> None:
        """Remove the hooks that ``_boot`` put in this child, since it now has caps of its own."""
        if boot := sys.modules.get("_gpusession_boot"):
            boot.stand_down()

    def revert(self, earlier: Earlier) -> None:
        self.environment.revert(earlier.changes)
        if self.mps and not driver.started():
            self.mps.leave()
        self.take_over()
        self.caps.enforce(earlier.plan or Plan.inherited())
        self._tell_pools(live=False)

    def keep_without_lease(self) -> None:
        """The pin and the caps stay, but caches are freed and children get no lease."""
        self.environment.restore(LEASE_VARIABLE, *_schedulers.settings())
        self._tell_pools(live=False)
        for adapter in self.caps.running():
            try:
                adapter.free_cache()
            except RuntimeError as error:  # After a GPU fault; that error is the one to show.
                console.say(f"{adapter.title}'s cache could not be freed: {error}")

    def inherit(self) -> None:
        """In a forked child. What it inherits is not its own change, and not for it to undo."""
        self.environment.changes.clear()
        if self.caps.plan:
            self.caps.plan = self.caps.plan._replace(preallocate=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A fork server keeps the environment of its first day, so each worker is sent today's."""
        settings = {name: os.environ.get(name) for name in self.environment.touched}
        return pkgutil.resolve_name, ("gpusession._claim.process:PROCESS.pin",), settings

    def __setstate__(self, settings: Mapping[str, str | None]) -> None:
        for name, value in settings.items():
            self.environment.put(name, value)
        self.take_over()
        self.caps.enforce(Plan.inherited())

    def _tell_pools(self, *, live: bool) -> None:
        """Reach the workers that do not start from this process's environment."""
        if _FORKSERVER in sys.modules:
            self._tell_forkserver()
        self._forkserver_hook.install() if live else self._forkserver_hook.remove()
        # joblib keeps its workers for minutes, and replaces them only when their arguments change.
        joblib: Any = real_module("joblib.executor")
        if getattr(joblib, "_executor_args", None):
            joblib._executor_args = {"outdated": True}

    def _tell_forkserver(self) -> None:
        # Each Process copies this dictionary, and is pickled with it when it starts.
        sys.modules["multiprocessing"].current_process()._config["gpusession"] = self
