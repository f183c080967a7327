"""What is in force in this process and for its children, and how to take it back."""

import json
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _schedulers
from .._boot._gpusession_reports import JOB_ID_VARIABLE, JOB_VARIABLE
from .._caps import console, driver
from .._caps.caps import PLAN_VARIABLE, Caps, Plan
from .._caps.import_hook import ImportHook, real_module

if TYPE_CHECKING:
    from .._gpu import mps

#: Children find the lease that they inherit here.
LEASE_VARIABLE = "GPUSESSION_LEASE"
#: And here what our variables were before, so that `submit` can leave the pin and the caps behind.
_OUTER_VARIABLE = "GPUSESSION_OUTER"
#: Release 8493615 does not say what they were before, so they are simply removed.
_SET_BY_OLD_RELEASES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "CUPY_GPU_MEMORY_LIMIT"),
    *("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"),
)
_FORKSERVER = "multiprocessing.forkserver"


class Earlier(NamedTuple):
    """What was in force at some time."""

    changes: Mapping[str, tuple[str | None, ...]]
    plan: Plan | None


NOTHING = Earlier({}, None)


class Pin:
    """The environment, caps and MPS client that keep this process and its children in a lease."""

    def __init__(self) -> None:
        self.caps = Caps()
        self.environment = self.caps.environment
        self.mps: mps.Client | None = None
        self._forkserver_hook = ImportHook({_FORKSERVER: self._tell_forkserver})

    @property
    def descriptors(self) -> list[int]:
        """The descriptors that keep our MPS daemon running, in any process that has them."""
        return [self.mps.lock.fd] if self.mps and self.mps.lock and self.mps.lock.fd >= 0 else []

    def snapshot(self) -> Earlier:
        return Earlier(dict(self.environment.changes), self.caps.plan)

    def pass_on(self, lease_id: str) -> None:
        """Put the children that start from now on under this lease."""
        self.environment.change({LEASE_VARIABLE: lease_id, **_schedulers.settings()})
        self._tell_pools(live=True)

    def note_changes(self) -> None:
        outer = _outer(self.environment.original(_OUTER_VARIABLE))
        for name, (before, ours, *_) in self.environment.changes.items():
            if name not in (_OUTER_VARIABLE, LEASE_VARIABLE):
                inherited = outer.get(name)
                outer[name] = [
                    inherited[0] if inherited and inherited[1] == before else before,
                    ours,
                ]
        self.environment.change({_OUTER_VARIABLE: json.dumps(outer)})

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
        """Keep the pin and the caps, but free the caches and give children no lease."""
        self.environment.restore(LEASE_VARIABLE, *_schedulers.settings())
        self._tell_pools(live=False)
        for adapter in self.caps.running():
            try:
                adapter.free_cache()
            except RuntimeError as error:  # After a GPU fault; that error is the one to show.
                console.say(f"{adapter.title}'s cache could not be freed: {error}")

    def inherit(self) -> None:
        """Forget the parent's changes in a forked child, since they are not for it to undo."""
        self.environment.changes.clear()
        if self.caps.plan:
            self.caps.plan = self.caps.plan._replace(preallocate=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Send each worker the present settings. A fork server keeps those that it started with."""
        import pkgutil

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
        if live:
            self._forkserver_hook.install()
        else:
            self._forkserver_hook.remove()
        # joblib keeps its workers for minutes, and replaces them only when their arguments change.
        joblib: Any = real_module("joblib.executor")
        if getattr(joblib, "_executor_args", None):
            joblib._executor_args = {"outdated": True}

    def _tell_forkserver(self) -> None:
        # Each Process copies this dictionary, and is pickled with it when it starts.
        sys.modules["multiprocessing"].current_process()._config["gpusession"] = self


def unpinned(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment without the lease, pin, caps and token of any job above."""
    env: dict[str, str | None] = {**environment, JOB_VARIABLE: None, JOB_ID_VARIABLE: None}
    if _OUTER_VARIABLE in env:
        for name, (before, ours) in _outer(env[_OUTER_VARIABLE]).items():
            env[name] = before if env.get(name) == ours else env.get(name)
    elif LEASE_VARIABLE in env or PLAN_VARIABLE in env:
        env |= dict.fromkeys(_SET_BY_OLD_RELEASES)
    path = (env.get("PYTHONPATH") or "").split(os.pathsep)
    if (rest := [p for p in path if not p.endswith(os.path.join("gpusession", "_boot"))]) != path:
        env["PYTHONPATH"] = os.pathsep.join(rest) or None
    env |= dict.fromkeys([LEASE_VARIABLE, PLAN_VARIABLE, _OUTER_VARIABLE, *_schedulers.settings()])
    return {name: value for name, value in env.items() if value is not None}


def _outer(text: str | None) -> dict[str, list[str | None]]:
    """For each variable, its value before any session, and the value that the last one gave it."""
    try:
        return {name: [before, ours] for name, (before, ours) in json.loads(text or "{}").items()}
    except (AttributeError, TypeError, ValueError):
        return {}
