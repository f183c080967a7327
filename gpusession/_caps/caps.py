"""Keeps every framework in this process pinned and capped, whenever it is imported."""

from __future__ import annotations

import functools
import importlib
import json
import os
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from .._boot import _gpusession_builds as builds
from .._boot._gpusession_reports import at_exit, report
from ..errors import IncompatibleError
from . import console, driver
from .adapter import Adapter, Cap, whole_pages
from .environment import Environment
from .frameworks import ADAPTERS
from .import_hook import ImportHook

#: Children find the plan here.
PLAN_VARIABLE = "GPUSESSION_CAP"
REPORT_VARIABLE = "GPUSESSION_REPORT"
OVERRIDE = f"To try it all the same, set {builds.CHECK_VARIABLE}=off."
BOOT_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "_boot")
_VISIBLE = "CUDA_VISIBLE_DEVICES"

TYPE_CHECKING = False
if TYPE_CHECKING:
    #: A GPU's UUID, a PID, and the most that its frameworks have had in use there and in pools.
    Mark = tuple[str, int, int, int]


class Plan(NamedTuple):
    """The pin and the limits of a lease, as a process and its children enforce them.

    The lists go by CUDA's device number under `pin`. Other releases read these fields too.
    """

    pin: dict[str, str]
    uuids: list[str]
    limits: list[int | None]
    totals: list[int]
    split: dict[str, float]
    sole: bool = False
    preallocate: bool = False
    #: Whether the driver holds the whole process to the budget.
    hard: bool = False
    #: For a rank, its own GPU. It must not preallocate on the others.
    own: int | None = None
    #: Each GPU's name and compute capability, and the newest CUDA that the driver runs.
    cards: Sequence[tuple[str, tuple[int, int] | None]] = ()
    driver_cuda: tuple[int, int] | None = None
    #: Whether the size was chosen by ``mem="auto"``, so that it pays to measure more closely.
    measure: bool = False
    #: The limits before the allowance is taken off. Earlier releases do not publish them.
    budgets: Sequence[int] = ()

    @classmethod
    def inherited(cls) -> Plan | None:
        """Return the plan that a parent has published, or None if there is no valid one."""
        try:
            fields = json.loads(os.environ[PLAN_VARIABLE])
            return cls(**{name: fields[name] for name in cls._fields if name in fields})
        except (KeyError, TypeError, ValueError):
            return None


class Caps:
    """Holds the adapters of this process, and applies a `Plan` through them."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.environment = Environment()
        self.adapters = {
            name: kind(self._current_cap, self.environment) for name, kind in ADAPTERS.items()
        }
        self.hook = ImportHook(
            {a.trigger: functools.partial(self._attach, a) for a in self.adapters.values()},
            before=self._before_import,
        )
        self._warned: set[str] = set()

    def publish(self, plan: Plan) -> None:
        """Pin, and put in the environment all that a child needs to be capped as we are."""
        path = self.environment.original("PYTHONPATH") or ""
        rest = [part for part in path.split(os.pathsep) if part != BOOT_FOLDER] if path else []
        settings = {
            **plan.pin,
            # If each child took the budget at once, two would be one too many.
            PLAN_VARIABLE: json.dumps(plan._replace(preallocate=False)._asdict()),
            "PYTHONPATH": os.pathsep.join([BOOT_FOLDER, *rest]),
        }
        for adapter in self.adapters.values():
            cap = _cap_for(plan, adapter, list(range(len(plan.uuids))))
            settings.update(adapter.settings(cap))
        self.environment.change(settings)

    def enforce(self, plan: Plan | None) -> None:
        """Hold this process's frameworks to *plan*. With None, remove every hook."""
        self.plan = plan
        if plan is None:
            self.hook.remove()
            self._warned.clear()
            for adapter in self.adapters.values():
                adapter.attached = False
                adapter.detach()
            return
        self.hook.install()
        at_exit(self._report_peaks, in_forks=plan.measure)
        for adapter in self.imported():
            if not adapter.attached:
                self._check_build(adapter, adapter.module.__file__)
            self._attach(adapter)

    def imported(self) -> list[Adapter]:
        """Return the adapters whose framework has been imported completely."""
        found = [a for a in self.adapters.values() if a.module is not None]
        for adapter in found:
            # Another thread began this import before the hook was there. This waits for it.
            if not adapter.attached:
                importlib.import_module(adapter.trigger)
        return [a for a in found if not getattr(a.module.__spec__, "_initializing", False)]

    def running(self) -> list[Adapter]:
        """Return the adapters whose framework has begun to use a GPU."""
        if not driver.started():
            return []
        if self.plan is None:
            return [adapter for adapter in self.imported() if adapter.started()]
        return [a for a in self.adapters.values() if a.attached and a.started()]

    def high_water(self) -> list[Mark]:
        """Return the peaks of this process's frameworks, for each GPU that they have used."""
        if not driver.started():
            return []
        if not driver.parked:
            for adapter in self.running():
                adapter.update_marks()
        split = self.plan.split if self.plan and self.plan.measure else {}
        found = []
        for ordinal, uuid in enumerate(driver.visible()):
            marks = {
                name: a.marks[ordinal] for name, a in self.adapters.items() if ordinal in a.marks
            }
            total_used = sum(used for used, _ in marks.values())
            total_pool = sum(pool for _, pool in marks.values())
            # Under a split, the budget has to be so large that each framework's part is enough.
            budgets = [int(used / split.get(name, 1)) for name, (used, _) in marks.items()]
            needed = max([total_used, *budgets])
            if needed:
                found.append((uuid, os.getpid(), needed, total_pool))
        return found

    def _report_peaks(self) -> None:
        if self.plan is None or not os.environ.get("GPUSESSION_JOB"):
            return
        marks = self.high_water()
        if marks:
            report(marks=marks)

    def inspect(self) -> None:
        """Warn about whatever has gone wrong since the frameworks were capped."""
        plan = self.plan
        if plan is None or not driver.started() or driver.parked:
            return
        ordinals = self._check_pin(plan)
        for adapter in self.adapters.values():
            if not adapter.attached:
                continue
            cap = self._current_cap(adapter)
            if cap:
                adapter.inspect(cap)
        running = self.running()
        if plan.hard and driver.under_mps() is False:
            self._warn_once(
                "mps", "CUDA has started without MPS, so the hard limit is not in force."
            )
        if not plan.hard and len(running) > 1 and not all(a.name in plan.split for a in running):
            holding = [a for a in running if any(a.held(n) for n in range(len(ordinals)))]
            if len(holding) > 1:
                split = ", ".join(f"{a.name!r}: 1" for a in holding)
                self._warn_once(
                    "split",
                    f"{' and '.join(a.title for a in holding)} both hold GPU memory, and together "
                    f"may exceed the budget. Split it with acquire(backend={{{split}}}).",
                )

    def _before_import(self, spec: ModuleSpec) -> None:
        [adapter] = (a for a in self.adapters.values() if a.trigger == spec.name)
        cap = self._current_cap(adapter)
        if cap:
            self._check_build(adapter, spec.origin)
            adapter.before_import(cap, spec.submodule_search_locations or ())

    def _check_build(self, adapter: Adapter, file: str | None) -> None:
        """Raise if the framework's build cannot run on a leased card, and warn if it may not."""
        plan = self.plan
        if plan is None or file is None or not builds.wanted():
            return
        build = read_build(adapter.name, file)
        for name, capability in plan.cards:
            verdict = builds.judge_here(build, name, capability, plan.driver_cuda)
            if verdict:
                certain, _, problem, fix = verdict
                if certain:
                    raise IncompatibleError(f"{problem}.", fix=f"{fix} {OVERRIDE}")
                self._warn_once(problem, f"{problem}. {fix}")

    def _attach(self, adapter: Adapter) -> None:
        """Hook into an imported framework if that is not yet done, and apply its cap."""
        if self.plan is None or adapter.module is None:
            return
        try:
            if not adapter.attached:
                adapter.detach()  # Ctrl-C may have left an earlier attempt half done.
                adapter.attach()
                adapter.attached = True
            cap = self._current_cap(adapter)
            if cap:
                adapter.apply(cap)
        except (AttributeError, TypeError) as error:
            adapter.uncapped(f"this release is not built as gpusession expects ({error}).")

    def _current_cap(self, adapter: Adapter) -> Cap | None:
        """Return a framework's cap, or None if CUDA sees no GPU of the lease."""
        plan = self.plan
        if plan is None:
            return None
        cap = _cap_for(plan, adapter, self._check_pin(plan))
        if cap.own is not None and not adapter.preallocates_by_gpu:
            cap = cap._replace(preallocate=False)
        if cap.preallocate and adapter.name not in plan.split:
            # Without a split the whole budget is the first framework's to take.
            others = [a for a in self.running() if a is not adapter]
            cap = cap._replace(preallocate=not others and not plan.split)
        return cap if cap.each() else None

    def _check_pin(self, plan: Plan) -> list[int | None]:
        """Return the index in the plan of each GPU that CUDA sees, or will see when it starts.

        A GPU outside the plan gives None. A launcher may narrow the pin for its workers. Any other
        change to the pin is undone if CUDA has not started, and causes a warning.
        """
        if driver.started():
            places = {driver.bare(uuid): n for n, uuid in enumerate(plan.uuids)}
            seen = [places.get(uuid) for uuid in driver.visible()]
            if None in seen:
                self._warn_once(
                    "moved",
                    f"CUDA has started on a GPU outside this lease, because {_VISIBLE} was changed "
                    "after the claim. Remove the line that sets it.",
                )
            return seen
        pinned = plan.pin[_VISIBLE].split(",")
        value = os.environ.get(_VISIBLE)
        if value is not None and value.strip() in ("", "-1"):
            return []
        entries = [entry.strip() for entry in (value or "all").split(",")]
        places = {name: n for names in (pinned, plan.uuids) for n, name in enumerate(names)}
        if all(entry in places for entry in entries):
            self.environment.change(
                {k: v for k, v in plan.pin.items() if os.environ.get(k) != v and k != _VISIBLE}
            )
            return [places[entry] for entry in entries]
        self.environment.change(plan.pin)
        console.warn(
            f"{_VISIBLE} was changed to {value!r}, which is outside this lease. "
            f"It is set back to {plan.pin[_VISIBLE]!r}."
        )
        return list(range(len(pinned)))

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            console.warn(text)


@functools.lru_cache(maxsize=None)
def read_build(name: str, file: str) -> dict[str, Any]:
    """Read what a framework was built for. *file* is any file at the top of its package."""
    return builds.read(name, os.path.dirname(os.path.dirname(file)))


def _cap_for(plan: Plan, adapter: Adapter, places: list[int | None]) -> Cap:
    """Work out one framework's part of the plan. *places* is what `Caps._check_pin` returns."""
    part = plan.split.get(adapter.name, 1.0)
    limits = [None if place is None else plan.limits[place] for place in places]
    # Where a GPU borrows the host's memory, CUDA can count several times what NVML does.
    totals = [
        driver.total_memory(ordinal) or plan.totals[place or 0]
        for ordinal, place in enumerate(places)
    ]
    own = None
    if plan.own is not None and plan.own in places:
        own = places.index(plan.own)
    budgets = dict(enumerate(zip(plan.uuids, plan.budgets)))
    reports_card = os.environ.get(REPORT_VARIABLE, "").strip().lower() == "card"
    return Cap(
        limits=tuple(None if limit is None else whole_pages(limit * part) for limit in limits),
        totals=tuple(totals),
        preallocate=plan.preallocate,
        sole=plan.sole and part == 1,
        hard=plan.hard,
        own=own,
        reported=not plan.sole and not reports_card,
        measure=plan.measure,
        budgets=tuple(None if place is None else budgets.get(place) for place in places),
    )
