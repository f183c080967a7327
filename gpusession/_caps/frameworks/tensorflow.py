"""Caps TensorFlow by writing a limit into every configuration on its way into the runtime.

The first allocator in a process is the one that counts, and the eager context, a ``Session``, a
``Server`` and a device listing can each be first, each with its own ``ConfigProto``. Working below
``tf.config`` also leaves a script's ``set_memory_growth`` lines as valid as they were.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from ...errors import IncompatibleError
from .. import driver
from ..adapter import Adapter, Cap, exact_fraction, whole_pages

_ROOTS = ("tensorflow", "tensorflow_core")
_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
#: The attribute that holds the cap under which the pool was made. It is set on one of TensorFlow's
#: modules, since it must outlast a session and this object.
_FIXED_LIMIT = "_gpusession_limit"


def _module_copies(*names: str) -> list[Any]:
    """Return every loaded copy of these modules of TensorFlow.

    Releases 1.15 to 2.1 load their modules twice, under two names, and use both copies.
    """
    found = (sys.modules.get(f"{root}.{name}") for name in names for root in _ROOTS)
    return list({id(module): module for module in found if module is not None}.values())


def _loaded(name: str) -> Any:
    return next(iter(_module_copies(name)), None)


class TensorFlow(Adapter):
    name = "tensorflow"
    title = "TensorFlow"
    trigger = "tensorflow"
    library = "libtensorflow_framework"
    first_step_imports = ("keras",)

    def settings(self, cap: Cap) -> dict[str, str]:
        return {_GROWTH: self.environment.original(_GROWTH) or "true"}

    def attach(self) -> None:
        old = "python.pywrap_tensorflow"  # Before 2.2 everything was in this one.
        client = _module_copies("python.client.pywrap_tf_session", old)
        entry_points: list[tuple[list[Any], str, Callable[..., Any]]] = [
            (
                _module_copies("python.pywrap_tfe", old),
                "TFE_ContextOptionsSetConfig",
                self._set_context_config,
            ),
            (client, "TF_NewSessionOptions", self._new_session_options),
            (client, "TF_NewServer", self._new_server),
        ]
        for modules, name, wrapper in entry_points:
            patched = [self.patch(module, name, wrapper) for module in modules]
            if not any(patched):
                self.uncapped(f"this release has no {name}, so it may start in an unknown way.")
        for module in _module_copies("python.client._pywrap_device_lib"):
            self.patch(module, "list_devices", self._list_devices)
        for module in _module_copies(old):
            self.patch(module, "list_devices", self._list_devices_before_2_2)
        for module in _module_copies("python.eager.context"):
            self.patch(module.Context, "_initialize_physical_devices", self._initialize_devices)

    def apply(self, cap: Cap) -> None:
        if self._fixed_limit():
            self.compare_fixed(self._fixed_limit(), cap.least)
        elif any(driver.has_context(ordinal) for ordinal, _ in cap.each()):
            # A Session or Server that has come and gone leaves no trace but its pool.
            self.warn(
                "TensorFlow is not held to the budget if it has already used the GPU: its pool "
                "cannot be changed afterwards. Call acquire() first."
            )

    def started(self) -> bool:
        context = _loaded("python.eager.context").context_safe()
        eager = context is not None and context._context_handle is not None
        return bool(self._fixed_limit() or eager) and driver.started()

    def held(self, ordinal: int) -> int:
        return self.reach(ordinal)  # It does not tell how far the pool has grown.

    def reach(self, ordinal: int) -> int:
        return self._fixed_limit()

    def high_water(self, ordinal: int) -> tuple[int, int] | None:
        context = _loaded("python.eager.context").context_safe()
        if context is None or context._context_handle is None:  # Asking would start it.
            return None
        used = context.get_memory_info(f"GPU:{ordinal}")["peak"]
        # The pool's size is not told, so all that NVML has seen may be cache.
        return used, max(used, self._fixed_limit())

    def on_host(self, thing: Any) -> Any:
        return thing.numpy() if type(thing).__name__ == "EagerTensor" else None

    def start(self, ordinal: int) -> None:
        device = self.device(ordinal)
        with self.module.device(device.name):
            self.module.raw_ops.Empty(shape=[1], dtype=self.module.float32)

    def device(self, ordinal: int | None) -> Any:
        kind = "CPU" if ordinal is None else "GPU"
        devices = importlib.import_module("tensorflow").config.list_logical_devices(kind)
        if not devices:
            raise IncompatibleError(
                "TensorFlow finds no GPU.", fix="Install a CUDA build: 'tensorflow[and-cuda]'."
            )
        return devices[min(ordinal or 0, len(devices) - 1)]

    def _fixed_limit(self) -> int:
        return getattr(_loaded("python.eager.context"), _FIXED_LIMIT, 0)

    def _initialize_devices(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not driver.started():
            self.cap()  # The last moment at which a pin that was overwritten can be put back.
        return original(*args, **kwargs)

    def _set_context_config(self, original: Callable[..., Any], options: Any, config: bytes) -> Any:
        return original(options, self._capped_config(config).SerializeToString())

    def _list_devices(self, original: Callable[..., Any], config: bytes | None = None) -> Any:
        return original(self._capped_config(config).SerializeToString())

    def _list_devices_before_2_2(
        self, original: Callable[..., Any], session_config: Any = None
    ) -> Any:
        serialized = session_config.SerializeToString() if session_config else None
        return original(self._capped_config(serialized))

    def _new_session_options(
        self, original: Callable[..., Any], target: Any = None, config: Any = None
    ) -> Any:
        if target:  # It runs on a server, perhaps on another machine, which has its own pool.
            return original(target=target, config=config)
        serialized = config.SerializeToString() if config else None
        return original(target=target, config=self._capped_config(serialized))

    def _new_server(self, original: Callable[..., Any], definition: bytes) -> Any:
        server = _loaded("core.protobuf.tensorflow_server_pb2").ServerDef.FromString(definition)
        config = server.default_session_config
        config.CopyFrom(self._capped_config(config.SerializeToString()))
        return original(server.SerializeToString())

    def _capped_config(self, serialized: bytes | None) -> Any:
        """Parse a ``ConfigProto``, and return it with the cap written in."""
        config = _loaded("core.protobuf.config_pb2").ConfigProto.FromString(serialized or b"")
        cap = self.cap()
        if cap is None or config.device_count.get("GPU") == 0:
            return config
        # TensorFlow is about to start CUDA anyway, and only then is a GPU's total known exactly.
        context = _loaded("python.eager.context").context()
        if hasattr(context, "list_physical_devices") and not context.list_physical_devices("GPU"):
            return config
        options = config.gpu_options
        self._write_limits(options, config.device_count.get("GPU"), cap)
        options.allow_growth = not cap.preallocate
        if cap.preallocate:
            self.environment.change({_GROWTH: "false"})  # It outranks the configuration.
        allocator = self.environment.original("TF_GPU_ALLOCATOR")
        if allocator in ("cuda_malloc_async", "cuda_malloc", "memory_guard"):
            self.uncapped(f"TF_GPU_ALLOCATOR={allocator} ignores the limit. Unset it.")
        elif getattr(options.experimental, "use_cuda_malloc_async", False):
            self.uncapped("use_cuda_malloc_async ignores the limit.")
        if not self._fixed_limit():
            setattr(_loaded("python.eager.context"), _FIXED_LIMIT, cap.least)
        return config

    def _write_limits(self, options: Any, count: int | None, cap: Cap) -> None:
        """Write the cap into ``GPUOptions``, as a fraction or as the sizes of logical devices.

        *count* is the number of GPUs that the configuration asks for, if it gives one.
        """
        listed = [int(n) for n in options.visible_device_list.split(",") if n.strip()]
        ordinals = (listed or list(range(len(cap.limits))))[:count]
        limits = [dict(cap.each()).get(ordinal, cap.least) for ordinal in ordinals]
        totals = [driver.total_memory(n) or dict(enumerate(cap.totals)).get(n, 0) for n in ordinals]
        fraction = options.per_process_gpu_memory_fraction
        if fraction > 0:
            limits = [min(n, whole_pages(fraction * total)) for n, total in zip(limits, totals)]
        virtual = options.experimental.virtual_devices
        if not virtual and len(set(totals)) == 1 and totals[0]:
            options.per_process_gpu_memory_fraction = exact_fraction(min(limits), totals[0])
            return
        # One fraction cannot serve unlike GPUs, and TensorFlow refuses it beside logical devices.
        options.per_process_gpu_memory_fraction = 0
        options.visible_device_list = ",".join(map(str, ordinals))
        for place, limit in enumerate(limits):
            if place >= len(virtual):
                virtual.add()
            sizes = virtual[place].memory_limit_mb
            asked = [size * 2**20 for size in sizes] or [limit]
            scale = min(1, limit / (sum(asked) or 1))
            sizes[:] = [whole_pages(size * scale) // 2**20 for size in asked]
            if scale < 1:
                self.warn(
                    f"TensorFlow's logical devices ask for {sum(asked) / 2**20:.0f} MiB, which is "
                    f"more than the budget; they are scaled down to {limit // 2**20} MiB."
                )
