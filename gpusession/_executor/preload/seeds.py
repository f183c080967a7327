"""The random generators of a forked worker, as they would be after a cold start.

That is fresh for each task, unless a module has given one a seed while it was imported.
"""

import functools
import gc
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..._caps.import_hook import ImportHook, real_module


class Seeds:
    def __init__(self) -> None:
        self._undo = ExitStack()
        #: For the global generators of `random` and NumPy, whether they have been given a seed.
        self._is_seeded: dict[str, bool] = {}
        self._python_state = random.getstate()
        self._torch_seed: int | None = None
        #: The modules' own generators that have no seed, and the entropy that NumPy drew for them.
        self._of_python: dict[int, random.Random] = {}
        self._of_numpy: list[Any] = []
        self._entropy: set[int] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the imports."""
        hook = ImportHook({"numpy.random": self._watch_numpy, "torch": self._note_torch_seed})
        with self._undo:
            hook.install()
            self._undo.callback(hook.remove)
            self._watch_global(random, "getstate", "setstate")
            self._after(random.Random, "seed", self._note_python_generator)
            yield
        self._python_state = random.getstate()
        if self._entropy:
            kind = sys.modules["numpy.random"].BitGenerator
            generators = (thing for thing in gc.get_objects() if issubclass(type(thing), kind))
            self._of_numpy = [g for g in generators if self._has_drawn_its_seed(g)]

    def renew(self) -> None:
        """In the fork. Python has given its global generator a new seed there already."""
        if self._is_seeded.get("random"):
            random.setstate(self._python_state)
        for generator in self._of_python.values():
            generator.seed()
        if not self._is_seeded.get("numpy.random") and (module := real_module("numpy.random")):
            module.seed()
        for bits in self._of_numpy:
            bits.state = type(bits)().state
        if (torch := real_module("torch")) and self._torch_seed in (None, torch.initial_seed()):
            torch.default_generator.seed()  # Those of the GPUs are made when CUDA starts.

    def _note_torch_seed(self) -> None:
        self._torch_seed = sys.modules["torch"].initial_seed()

    def _note_python_generator(self, _: None, generator: random.Random, *seed: Any) -> None:
        self._of_python[id(generator)] = generator
        if seed and seed[0] is not None:
            del self._of_python[id(generator)]

    def _watch_numpy(self) -> None:
        module = sys.modules["numpy.random"]
        self._watch_global(module, "get_state", "set_state")
        self._after(module.bit_generator, "randbits", lambda bits, *_: self._entropy.add(bits))

    def _has_drawn_its_seed(self, generator: Any) -> bool:
        entropy = getattr(getattr(generator, "seed_seq", None), "entropy", None)
        return isinstance(entropy, int) and entropy in self._entropy

    def _watch_global(self, module: Any, get: str, put: str) -> None:
        """A module may save the state, use a seed for a moment, and put the state back."""
        name, saved = module.__name__, [True]

        def note(is_seeded: bool) -> None:
            self._is_seeded[name] = is_seeded

        self._after(module, "seed", lambda _, *seed: note(bool(seed) and seed[0] is not None))
        self._after(module, get, lambda *_: saved.append(self._is_seeded.get(name, False)))
        self._after(module, put, lambda *_: note(saved[-1]))

    def _after(self, owner: Any, name: str, note: Callable[..., object]) -> None:
        """Call *note* with the result and the arguments of each call, until the imports end."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def noted(*args: Any, **kwargs: Any) -> Any:
            note(result := original(*args, **kwargs), *args, *kwargs.values())
            return result

        setattr(owner, name, noted)
        self._undo.callback(setattr, owner, name, original)
