"""The base class through which gpusession caps and measures a framework."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from . import console, driver
from .environment import Environment
from .import_hook import real_module

#: This name is in the memory map of a process that has shared GPU memory. It must not be parked.
SHARING_MARK = "gpusession-shares-gpu-memory-"


class Cap(NamedTuple):
    """One framework's limits, by CUDA's device number."""

    #: None for a GPU that is visible but outside the lease.
    limits: tuple[int | None, ...]
    #: The memory that CUDA reports for each GPU, which frameworks take their fractions of.
    totals: tuple[int, ...]
    preallocate: bool = False
    #: Whether the GPUs have no other tenant.
    sole: bool = False
    #: Whether the driver enforces the budget, whatever the framework does.
    hard: bool = False
    #: For a rank, the one GPU that it may preallocate on.
    own: int | None = None
    #: Whether the framework is to report its limit as the size of the GPU.
    reported: bool = False
    #: Whether a high-water mark is worth some time at each allocation.
    measure: bool = False
    #: For each GPU in the lease, its UUID and the budget of the whole process there.
    budgets: tuple[tuple[str, int] | None, ...] = ()

    def each(self) -> list[tuple[int, int]]:
        """Return the device number and the limit of each GPU in the lease."""
        return [(n, limit) for n, limit in enumerate(self.limits) if limit is not None]

    @property
    def least(self) -> int:
        """The smallest limit on any GPU in the lease."""
        return min(limit for _, limit in self.each())

    @property
    def fraction(self) -> float:
        """The smallest limit as a fraction, for a framework with one setting for all its GPUs."""
        return min(exact_fraction(limit, self.totals[n]) for n, limit in self.each())


def whole_pages(nbytes: float) -> int:
    """Round a limit down to the driver's 2 MiB pages, but not to zero, which means no limit.

    TensorFlow rounds its pool up to a page, and a pool that is past its limit grows without end.
    """
    return max(1, int(nbytes) // 2**21) * 2**21


def exact_fraction(limit: int, total: int) -> float:
    """Return the fraction of *total* that gives exactly *limit* when the product is truncated."""
    return (limit + 0.5) / total


class Adapter:
    """Caps and measures one framework. Each framework has a subclass in ``frameworks``.

    Only `start` and `device` may import the framework or start CUDA.
    """

    name: str
    title: str
    #: The module after whose import `attach` is called.
    trigger: str
    #: Whether it can take its budget at once on one GPU and not on the others.
    preallocates_by_gpu = False
    #: If only our hooks can cap it, a part of the name of a library that shows that it is loaded.
    library = ""
    #: Whether it can be imported before its GPU is known.
    can_preload = True
    #: The modules that its first training step imports.
    first_step_imports: tuple[str, ...] = ()

    def __init__(self, get_cap: Callable[[Adapter], Cap | None], environment: Environment) -> None:
        self._get_cap = get_cap
        self.environment = environment
        self._patches: list[tuple[Any, str, Any, Any]] = []
        self._warned: set[str] = set()
        self.attached = False
        #: By device, the most that it has had in use, and the most in its pool.
        self.marks: dict[int, tuple[int, int]] = {}

    @property
    def module(self) -> Any:
        return real_module(self.trigger)

    def cap(self) -> Cap | None:
        """Return the current cap. Hooks call this each time, since a session can be resized."""
        return self._get_cap(self)

    def settings(self, cap: Cap) -> dict[str, str]:
        """Return the variables that cap the framework, even in a child without our hooks."""
        return {}

    def before_import(self, cap: Cap, package: Sequence[str]) -> None:
        """Prepare a framework that starts CUDA as it is imported. *package* is its search path."""

    def attach(self) -> None:
        """Hook into the framework, which has been imported."""

    def detach(self) -> None:
        """Undo every patch, except where other code has since replaced ours."""
        for owner, attribute, original, patched in reversed(self._patches):
            if getattr(owner, attribute) is patched:
                _assign(owner, attribute, original)
        self._patches.clear()
        self._warned.clear()

    def apply(self, cap: Cap) -> None:
        """Put a new cap in force, or warn."""

    def inspect(self, cap: Cap) -> None:
        """Warn if the program has got round the cap. A background thread calls this."""

    def started(self) -> bool:
        """Return whether the framework has begun to use a GPU."""
        raise NotImplementedError

    def held(self, ordinal: int) -> int:
        """Return the size of the framework's pool on a GPU, erring on the high side."""
        raise NotImplementedError

    def reach(self, ordinal: int) -> int:
        """Return how far the pool may grow, if its limit can no longer be changed."""
        return 0

    def high_water(self, ordinal: int) -> tuple[int, int] | None:
        """Return the peak bytes in use and in the pool, or None if they are not known.

        These are the framework's own counts, which a script can reset.
        """
        return None

    def update_marks(self) -> None:
        """Raise `marks` to the framework's current peaks."""
        for ordinal in range(len(driver.visible())):
            with suppress(Exception):  # After a GPU fault, or with an allocator that keeps none.
                peaks = self.high_water(ordinal)
                if peaks:
                    used, pool = self.marks.get(ordinal, (0, 0))
                    self.marks[ordinal] = max(used, peaks[0]), max(pool, peaks[1])

    def reported_total(self, ordinal: int) -> int | None:
        """Return the size that the framework should report for a GPU, or None for the card's."""
        cap = self.cap()
        return dict(cap.each()).get(ordinal) if cap and cap.reported else None

    def reported_memory(
        self, ordinal: int, card: tuple[int, int], own_limit: float
    ) -> tuple[int, int]:
        """Return the free and the total memory that the framework should report.

        *card* is the same pair from the driver. *own_limit* is the limit that the script has set.
        """
        total, cap = self.reported_total(ordinal), self.cap()
        if total is None or cap is None:
            return card
        free = max(0, int(min(total, own_limit)) - self.held(ordinal))
        if cap.hard:
            # Under MPS the driver's figure is this process's own, and also counts other libraries.
            return min(free, card[0]), total
        left = _left_of_budget(cap, ordinal)
        return (free if left is None else min(free, left)), total

    def preferences(self) -> dict[str, Any]:
        """Return the global settings that change results, which a script makes at its top."""
        return {}

    def set_preference(self, name: str, value: Any) -> None:
        """Apply one of the settings that `preferences` has returned in another process."""
        raise NotImplementedError

    def on_host(self, thing: Any) -> Any:
        """Copy one of the framework's arrays so that it can be unpickled without CUDA.

        Return None if *thing* is not such an array.
        """
        return None

    def free_cache(self) -> None:
        """Give unused memory back to the driver."""

    def start(self, ordinal: int) -> None:
        """Make the framework set its pool up now."""
        raise NotImplementedError

    def device(self, ordinal: int | None) -> Any:
        """Return the framework's own object for a GPU, or for the CPU if *ordinal* is None."""
        raise NotImplementedError

    def patch(self, owner: Any, attribute: str, wrapper: Callable[..., Any]) -> bool:
        """Route calls through ``wrapper(original, ...)``. Return False if there is no function."""
        original = getattr(owner, attribute, None)
        if original is None:
            return False

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self._patches.append((owner, attribute, original, patched))
        setattr(owner, attribute, patched)
        return True

    def patch_property(self, owner: Any, attribute: str, wrapper: Callable[..., Any]) -> None:
        """Make the attribute of every instance ``wrapper(instance, its true value)``."""
        original = getattr(owner, attribute, None)
        if original is not None:
            patched = property(lambda instance: wrapper(instance, original.__get__(instance)))
            self._patches.append((owner, attribute, original, patched))
            _assign(owner, attribute, patched)

    def warn(self, text: str) -> None:
        """Give a warning, unless it has been given since the last `detach`."""
        if text not in self._warned:
            self._warned.add(text)
            console.warn(text)

    def uncapped(self, why: str) -> None:
        """Warn that the framework is not capped, unless the driver enforces the budget anyway."""
        cap = self.cap()
        if not (cap and cap.hard):
            self.warn(f"{self.title} is not held to the budget: {why}")

    def compare_fixed(self, fixed: int, wanted: int) -> None:
        """Tell the user if a pool that cannot be changed differs from the cap."""
        if abs(fixed - wanted) > 2**24:
            self.warn(
                f"{self.title}'s memory limit stays at {fixed / 2**30:.1f} GiB, not "
                f"{wanted / 2**30:.1f} GiB: it cannot change once {self.title} has started. "
                "Restart the process, and call acquire() with the final size first."
            )


def _left_of_budget(cap: Cap, ordinal: int) -> int | None:
    """Return the budget less all that this process holds on a GPU, or None if that is unknown.

    This counts what no pool does, such as another library's memory or an inference server's cache.
    """
    from . import process_memory  # Most programs never ask for the free memory.

    entry = cap.budgets[ordinal] if cap.budgets else None
    if entry is None:
        return None
    uuid, budget = entry
    held = process_memory.held(uuid, cap.totals[ordinal])
    return None if held is None else max(0, budget - held)


def mark_sharing(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call *original*, and mark this process as one that shares GPU memory.

    It wraps the calls that export GPU memory to another process, or import it.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            _sharing_mark()
    return original(*args, **kwargs)


@functools.lru_cache(maxsize=None)
def _sharing_mark() -> object:
    """Map a file named with `SHARING_MARK`. The cache keeps the mapping alive."""
    import mmap
    import tempfile

    with tempfile.NamedTemporaryFile(prefix=SHARING_MARK) as file:
        file.truncate(1)
        return mmap.mmap(file.fileno(), 1)


def _assign(owner: Any, attribute: str, value: Any) -> None:
    """Set an attribute, even on a class that refuses `setattr`."""
    try:
        setattr(owner, attribute, value)
    except TypeError:
        # A Cython class refuses. A subclass would not do, since arrays hand out the class itself.
        import ctypes
        import gc

        gc.get_referents(vars(owner))[0][attribute] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def warm_block(limit: int, held: int) -> int:
    """Return how many bytes a caching allocator should preallocate.

    It is less than the limit, because one large block cannot serve small tensors or other streams,
    and cannot be given back while any of it is in use.
    """
    return whole_pages(limit - held - max(limit // 16, 2**25))
