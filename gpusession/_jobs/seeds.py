"""The global random generators of a forked worker, as they would be after a cold start.

That is fresh for each task, unless a module has seeded one while it was imported.
"""

import functools
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .._caps.import_hook import ImportHook, real_module


class Seeds:
    def __init__(self) -> None:
        self._seeded: set[str] = set()
        self._torch_seed: int | None = None
        self._python_state = random.getstate()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the imports."""
        with ExitStack() as undo:
            callbacks = {"numpy.random": lambda: self._watch("numpy.random", undo)}
            hook = ImportHook({**callbacks, "torch": self._note_torch_seed})
            hook.install()
            undo.callback(hook.remove)
            self._watch("random", undo)
            yield
        self._python_state = random.getstate()

    def renew(self) -> None:
        """In the fork. Python has given its own generator a new seed there already."""
        if "random" in self._seeded:
            random.setstate(self._python_state)
        if "numpy.random" not in self._seeded and (numpy_random := real_module("numpy.random")):
            numpy_random.seed()
        if (torch := real_module("torch")) and self._torch_seed in (None, torch.initial_seed()):
            torch.default_generator.seed()  # Those of the GPUs are made when CUDA starts.

    def _note_torch_seed(self) -> None:
        self._torch_seed = sys.modules["torch"].initial_seed()

    def _watch(self, name: str, undo: ExitStack) -> None:
        module: Any = sys.modules[name]
        original = module.seed

        @functools.wraps(original)
        def seed(*args: Any, **kwargs: Any) -> None:
            is_fixed = any(value is not None for value in (*args, *kwargs.values()))
            self._seeded.add(name) if is_fixed else self._seeded.discard(name)
            original(*args, **kwargs)

        module.seed = seed
        undo.callback(setattr, module, "seed", original)
