"""Caps JAX through the fraction for XLA's pool, which is fixed when the GPU client is made."""

from __future__ import annotations

import atexit
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from ...errors import IncompatibleError
from .. import driver
from ..adapter import Adapter, Cap

_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
#: The newer name. With both set, JAX gives the GPU up and runs on the CPU.
_NEW_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_UNIFIED = "TF_FORCE_UNIFIED_MEMORY"
_PREFERENCES = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_debug_nans",
    "jax_debug_infs",
    "jax_disable_jit",
    "jax_numpy_rank_promotion",
    "jax_numpy_dtype_promotion",
    "jax_enable_compilation_cache",
    "jax_compilation_cache_dir",
    "jax_compilation_cache_max_size",
    "jax_persistent_cache_min_compile_time_secs",
    "jax_persistent_cache_min_entry_size_bytes",
)


class Jax(Adapter):
    name = "jax"
    title = "JAX"
    trigger = "jaxlib.xla_client"
    first_step_imports = ("jaxlib.mlir.dialects.builtin", "jaxlib.mlir.dialects.mhlo")

    #: The cap that the pool was made under, if our hook was in place then.
    _fixed_limit: int | None = None

    def settings(self, cap: Cap) -> dict[str, str]:
        name = _NEW_FRACTION if self.environment.original(_NEW_FRACTION) else _FRACTION
        return {
            name: repr(self._fraction(cap, self.environment.original(name))),
            _PREALLOCATE: self.environment.original(_PREALLOCATE) or "false",
        }

    def attach(self) -> None:
        # Scripts often set these variables themselves, after us. Without the hooks, in releases
        # that have no such functions, the variables still do the work.
        self.patch(self.module, "generate_pjrt_gpu_plugin_options", self._read_options)
        self.patch(self.module, "make_c_api_client", self._make_client)

    def apply(self, cap: Cap) -> None:
        if not self.started():
            return
        if self._fixed_limit is not None:
            self.compare_fixed(self._fixed_limit, cap.least)
        elif not all(0 < self.reach(n) <= limit + 2**24 for n, limit in cap.each()):
            self.uncapped(
                "it started before acquire(), and its limit cannot change. Acquire first."
            )

    def started(self) -> bool:
        return self._client() is not None

    def held(self, ordinal: int) -> int:
        return self._statistic(ordinal, "pool_bytes") or self.reach(ordinal)

    def reach(self, ordinal: int) -> int:
        return self._statistic(ordinal, "bytes_limit")

    def high_water(self, ordinal: int) -> tuple[int, int] | None:
        used = self._statistic(ordinal, "peak_bytes_in_use")
        return used, self._statistic(ordinal, "peak_pool_bytes") or used

    def preferences(self) -> dict[str, Any]:
        values = importlib.import_module("jax").config.values
        return {name: values[name] for name in _PREFERENCES if values.get(name) is not None}

    def set_preference(self, name: str, value: Any) -> None:
        importlib.import_module("jax").config.update(name, value)

    def on_host(self, thing: Any) -> Any:
        jax = importlib.import_module("jax")
        return jax.device_get(thing) if isinstance(thing, jax.Array) else None

    def start(self, ordinal: int) -> None:
        device = self.device(ordinal)
        # The pool is taken at the first allocation.
        importlib.import_module("jax").device_put(0, device).block_until_ready()

    def device(self, ordinal: int | None) -> Any:
        jax = importlib.import_module("jax")
        if ordinal is None:
            return jax.devices("cpu")[0]
        try:
            devices = jax.local_devices(backend="gpu")
        except RuntimeError as error:
            raise IncompatibleError(
                f"JAX cannot use the GPU: {error}",
                fix="Install a CUDA build, such as 'jax[cuda12]'.",
            ) from error
        return devices[min(ordinal, len(devices) - 1)]  # A rank may have been given only its own.

    def _fraction(self, cap: Cap, users_value: Any) -> float:
        """Return the cap's fraction, or the user's own if that is lower.

        With unified memory, a fraction above 1 asks for the host's memory. A job that has the GPU
        to itself may keep such a fraction.
        """
        if cap.sole and _is_unified():
            # Our own setting may have replaced the user's before the script turned that on.
            earlier = [self.environment.original(name) for name in (_NEW_FRACTION, _FRACTION)]
            for value in (users_value, *earlier):
                if _float_or_zero(value) > 1:
                    return _float_or_zero(value)
            return cap.fraction
        users_fraction = _float_or_zero(users_value)
        return users_fraction if 0 < users_fraction < cap.fraction else cap.fraction

    def _client(self) -> Any:
        bridge = sys.modules.get("jax._src.xla_bridge")
        return getattr(bridge, "_backends", {}).get("cuda")

    def _statistic(self, ordinal: int, name: str) -> int:
        devices = [d for d in self._client().local_devices() if d.local_hardware_id == ordinal]
        if not devices:
            return 0
        statistics = devices[0].memory_stats() or {}
        return int(statistics.get(name) or 0)

    def _read_options(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if os.environ.get(_NEW_FRACTION):
            self.environment.change({_FRACTION: None})
        return original(*args, **kwargs)

    def _make_client(
        self,
        original: Callable[..., Any],
        plugin_name: str,
        options: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        cap = self.cap() if plugin_name.lower() == "cuda" else None
        if cap and not driver.started():
            # The client is about to do so. Only then is the total known that a fraction is of.
            driver.start()
            cap = self.cap()
        if cap:
            options = dict(options or {})
            options["memory_fraction"] = self._fraction(cap, options.get("memory_fraction"))
            options["preallocate"] = cap.preallocate or options.get("preallocate", False)
            self._fixed_limit = cap.least
            atexit.register(self.update_marks)  # JAX's own handler drops the client before ours.
            if options.get("allocator", "default") not in ("default", "bfc"):
                self.uncapped(f"its {options['allocator']!r} allocator ignores the limit.")
            elif _is_unified() and not cap.sole:
                self.uncapped(
                    f"with {_UNIFIED} it may fill the whole GPU. Claim one, or unset that."
                )
        return original(plugin_name, options, *args, **kwargs)


def _is_unified() -> bool:
    """Return whether unified memory is on. XLA then takes any fraction below 1 as 1."""
    return os.environ.get(_UNIFIED, "").lower() in ("1", "true")


def _float_or_zero(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return 0
