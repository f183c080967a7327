"""Caps CuPy through a limit on its default memory pool."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from ...errors import IncompatibleError
from .. import driver
from ..adapter import Adapter, Cap, mark_sharing, warm_block

_LIMIT = "CUPY_GPU_MEMORY_LIMIT"
_RUNTIME = "cupy_backends.cuda.api.runtime"


class CuPy(Adapter):
    name = "cupy"
    title = "CuPy"
    trigger = "cupy"
    preallocates_by_gpu = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._used = False
        #: The limits that came from us, which a later session may raise.
        self._our_limits: set[int] = set()
        #: By device, the most in use and in the pool that `_counting_malloc` has seen.
        self._peaks: dict[int, tuple[int, int]] = {}
        self._uncounted_bytes = 0

    def settings(self, cap: Cap) -> dict[str, str]:
        limit = self._lower_to_users_limit(cap.least, min(cap.totals))
        self._our_limits.add(limit)
        return {_LIMIT: str(limit)}

    def attach(self) -> None:
        # The variable is read once, and a script may overwrite it. So the first allocation, which
        # starts CUDA anyway, comes through us.
        if self._on_default_pool():
            self._used = self.started()
            if not self._used:
                self.module.cuda.set_allocator(self._first_malloc)
        self.patch_property(self.module.cuda.Device, "mem_info", self._device_memory)
        for runtime in (self.module.cuda.runtime, sys.modules.get(_RUNTIME)):
            self.patch(runtime, "memGetInfo", self._current_memory)
            self.patch(runtime, "getDeviceProperties", self._properties)
            for name in ("ipcGetMemHandle", "ipcOpenMemHandle"):
                self.patch(runtime, name, mark_sharing)

    def detach(self) -> None:
        self._remove_allocator_hook()
        super().detach()

    def apply(self, cap: Cap) -> None:
        self.inspect(cap)
        if self.started():
            self._set_limits(cap)

    def inspect(self, cap: Cap) -> None:
        if not self._on_default_pool():
            self.uncapped("the limit covers its default pool, and another allocator is in use.")
            return
        if not self.started():
            return
        for ordinal, limit in cap.each():
            if not driver.has_context(ordinal):
                continue
            with self.module.cuda.Device(ordinal):
                pool = self.module.get_default_memory_pool()
                if not 0 < pool.get_limit() <= limit:
                    pool.set_limit(size=limit)
                    self._our_limits.add(limit)

    def started(self) -> bool:
        # A script that installs the default pool itself has replaced our hook.
        return self._used or any(map(self.held, range(len(driver.visible()))))

    def held(self, ordinal: int) -> int:
        if not driver.has_context(ordinal):  # Selecting the device would make one.
            return 0
        with self.module.cuda.Device(ordinal):
            return int(self.module.get_default_memory_pool().total_bytes())

    def high_water(self, ordinal: int) -> tuple[int, int] | None:
        return self._peaks.get(ordinal)

    def on_host(self, thing: Any) -> Any:
        return thing.get() if isinstance(thing, self.module.ndarray) else None

    def free_cache(self) -> None:
        for ordinal in range(len(driver.visible())):
            if self.held(ordinal):
                with self.module.cuda.Device(ordinal):
                    self.module.get_default_memory_pool().free_all_blocks()

    def start(self, ordinal: int) -> None:
        with self.device(ordinal):
            self.module.cuda.alloc(1)

    def device(self, ordinal: int | None) -> Any:
        if ordinal is None:
            raise IncompatibleError(
                "CuPy has no CPU device, and this session is simulated or on the CPU.",
                fix="Use NumPy where dev.device is 'cpu'.",
            )
        return importlib.import_module("cupy").cuda.Device(ordinal)

    def _on_default_pool(self) -> bool:
        pool = self.module.get_default_memory_pool()
        return self.module.cuda.get_allocator() in (pool.malloc, *self._hooks())

    def _hooks(self) -> tuple[Callable[[int], Any], ...]:
        return self._first_malloc, self._counting_malloc

    def _remove_allocator_hook(self) -> None:
        if self.module and self.module.cuda.get_allocator() in self._hooks():
            self.module.cuda.set_allocator(self.module.get_default_memory_pool().malloc)

    def _first_malloc(self, size: int) -> Any:
        """Set the limits and allocate. This is CuPy's allocator until its first allocation."""
        if not self._used:
            cap = self.cap()
            if cap:
                self._set_limits(cap)
            self._used = True
            self._remove_allocator_hook()
            if cap and cap.measure and self._on_default_pool():
                self.module.cuda.set_allocator(self._counting_malloc)
                return self._counting_malloc(size)
        return self.module.get_default_memory_pool().malloc(size)

    def _counting_malloc(self, size: int) -> Any:
        """Allocate and record the peak, of which CuPy keeps no count.

        To save time, the pool is read only once for every 4 MiB allocated.
        """
        pool = self.module.get_default_memory_pool()
        memory = pool.malloc(size)
        self._uncounted_bytes += size
        if self._uncounted_bytes >= 2**22:
            self._uncounted_bytes = 0
            used, held = self._peaks.get(memory.device_id, (0, 0))
            counted = max(used, pool.used_bytes()), max(held, pool.total_bytes())
            self._peaks[memory.device_id] = counted
        return memory

    def _device_memory(self, device: Any, card: tuple[int, int]) -> tuple[int, int]:
        with device:
            own_limit = self.module.get_default_memory_pool().get_limit()
        return self.reported_memory(device.id, card, own_limit or card[1])

    def _current_memory(self, original: Callable[[], Any]) -> tuple[int, int]:
        card = original()
        return self._device_memory(self.module.cuda.Device(), card)

    def _properties(self, original: Callable[[int], Any], device: int) -> Any:
        properties = original(device)
        properties["totalGlobalMem"] = self.reported_total(device) or properties["totalGlobalMem"]
        return properties

    def _set_limits(self, cap: Cap) -> None:
        cupy = self.module
        pool = cupy.get_default_memory_pool()
        current = cupy.cuda.runtime.getDevice()
        for ordinal, limit in cap.each():
            if ordinal != current and not driver.has_context(ordinal):
                continue  # It has the variable's limit, and `inspect` follows up.
            with cupy.cuda.Device(ordinal):
                limit = self._lower_to_users_limit(limit, cap.totals[ordinal])
                if pool.get_limit() not in (0, *self._our_limits):  # The script has set its own.
                    limit = min(limit, pool.get_limit())
                else:
                    self._our_limits.add(limit)
                pool.set_limit(size=limit)
                if pool.total_bytes() > limit:
                    pool.free_all_blocks()
                elif cap.preallocate and cap.own in (None, ordinal):
                    pool.malloc(warm_block(limit, pool.total_bytes()))

    def _lower_to_users_limit(self, limit: int, total: int) -> int:
        """Return *limit*, or the user's own value of CuPy's variable if that is lower."""
        text = (self.environment.original(_LIMIT) or "0").strip()
        try:
            users_limit = int(float(text[:-1]) / 100 * total) if text.endswith("%") else int(text)
        except (ValueError, OverflowError):
            return limit
        return min(limit, users_limit) if users_limit > 0 else limit
