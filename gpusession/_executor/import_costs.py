"""How much of a task went into importing frameworks, and the advice to preload them."""

import functools
import time
from collections.abc import Mapping
from importlib.machinery import ModuleSpec

from .._caps import console
from .._caps.frameworks import ADAPTERS
from .._caps.import_hook import ImportHook

#: The advice needs this many tasks, whose imports take this many seconds on average.
_LEAST_TASKS, _LEAST_SECONDS = 3, 0.5


class ImportTimer:
    """Times the imports of frameworks in a worker, from the start of its task."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._outermost: tuple[str, float] | None = None
        callbacks = {
            module: functools.partial(self._ended, module, name)
            for name, adapter in ADAPTERS.items()
            for module in (name, *adapter.first_step_imports)
            if adapter.can_preload
        }
        ImportHook(callbacks, before=self._began).install()

    def _began(self, spec: ModuleSpec) -> None:
        self._outermost = self._outermost or (spec.name, time.monotonic())

    def _ended(self, module: str, framework: str) -> None:
        if self._outermost and self._outermost[0] == module:
            seconds, self._outermost = time.monotonic() - self._outermost[1], None
            self.seconds[framework] = self.seconds.get(framework, 0) + seconds


class PreloadAdvice:
    """Tells the user, once, if the tasks spend most of their time in imports."""

    def __init__(self) -> None:
        self._tasks, self._in_all, self._in_imports = 0, 0.0, 0.0
        self._frameworks: set[str] = set()
        self._is_given = False

    def count(self, seconds: float, imports: Mapping[str, float]) -> None:
        self._tasks, self._in_all = self._tasks + 1, self._in_all + seconds
        self._in_imports += sum(imports.values())
        self._frameworks.update(imports)
        enough = max(self._in_all / 2, _LEAST_SECONDS * self._tasks)
        if not self._is_given and self._tasks >= _LEAST_TASKS and self._in_imports > enough:
            self._is_given = True
            console.say(
                f"these tasks spend {self._in_imports / self._in_all:.0%} of their time in imports."
                f" Executor(preload={sorted(self._frameworks)}) would do those only once."
            )
