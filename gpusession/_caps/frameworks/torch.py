"""Caps PyTorch through its caching allocator's fraction, set at the moment that it starts CUDA.

The setter would itself start CUDA, so it is queued with PyTorch's own deferred calls. The
``PYTORCH_ALLOC_CONF`` key is not used: releases before 2.10 refuse to start with it.
"""

from __future__ import annotations

import functools
import importlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .. import driver
from ..adapter import Adapter, Cap, mark_sharing, warm_block

#: The least total that is reported beside the free memory. transformers takes 1.2 GiB off that
#: total and allocates the rest, so it cannot load a model on a GPU that seems to be smaller.
_LEAST_TOTAL = 1230 * 2**20
#: Settings under ``torch.backends``. Each comes before those that setting it can change.
_BACKEND_SETTINGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "mkldnn.enabled",
    "fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
)
_ATTENTION_KERNELS = ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")


class Torch(Adapter):
    name = "torch"
    title = "PyTorch"
    trigger = "torch"
    preallocates_by_gpu = True
    library = "libtorch_cuda"
    first_step_imports = ("torch._dynamo",)  # Every optimizer does, and it takes seconds.

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._queued = False
        self._original_setter: Any = None
        #: By device, the fraction that the user chose.
        self._users_fractions: dict[int, float] = {}
        #: By device, the fraction that the allocator has.
        self._in_force: dict[int, float] = {}

    def attach(self) -> None:
        cuda = self.module.cuda
        if not self.module.version.cuda:
            return
        # Releases 1.13 to 2.3 remember the count from before the pin.
        if hasattr(cuda.device_count, "cache_clear"):
            cuda.device_count.cache_clear()
        self._original_setter = getattr(cuda, "set_per_process_memory_fraction", None)
        if self._original_setter is None:
            self.uncapped("releases before 1.8 have no memory limit.")
            return
        self._check_caching()
        for owner in (cuda, cuda.memory):
            self.patch(owner, "set_per_process_memory_fraction", self._set_users_fraction)
        self.patch(cuda, "_lazy_init", self._lazy_init)
        # Beneath the public functions, which may have been imported by name already, and which
        # `torch.compile` knows by their identity.
        native = self.module._C
        self.patch(getattr(native, "_cudart", None), "cudaMemGetInfo", self._memory_info)
        self.patch(native, "_accelerator_getMemoryInfo", self._memory_info)
        properties = getattr(native, "_CudaDeviceProperties", None)
        self.patch_property(properties, "total_memory", self._total_memory)
        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
            self.patch(native, name, self._reset_peak)
        for name in ("_share_cuda_", "_new_shared_cuda"):
            self.patch(getattr(self.module, "UntypedStorage", None), name, mark_sharing)
        if not cuda.is_initialized() and not self._queued:
            self._queued = True
            cuda._lazy_call(self._on_start)

    def apply(self, cap: Cap) -> None:
        if self.started():
            self._set_limits(cap)

    def inspect(self, cap: Cap) -> None:
        """Lower a fraction that is above the cap.

        A script can set one through a setter that it imported by name before we wrapped it.
        """
        get_fraction = getattr(self.module.cuda, "get_per_process_memory_fraction", None)
        if get_fraction is None:
            return
        for ordinal, limit in cap.each():
            if ordinal not in self._in_force:
                continue
            fraction = get_fraction(ordinal)
            if fraction * cap.totals[ordinal] > limit + 2**24:
                self._clamp_users_fraction(ordinal, fraction)

    def started(self) -> bool:
        return bool(self.module.cuda.is_initialized())

    def held(self, ordinal: int) -> int:
        try:
            return int(self.module.cuda.memory_reserved(ordinal))
        except RuntimeError:  # A pluggable allocator keeps no figures.
            return 0

    def high_water(self, ordinal: int) -> tuple[int, int] | None:
        figures = self.module.cuda.memory_stats_as_nested_dict(ordinal)
        return figures["allocated_bytes"]["all"]["peak"], figures["reserved_bytes"]["all"]["peak"]

    def preferences(self) -> dict[str, Any]:
        torch = self.module
        found: dict[str, Any] = {}
        found["set_default_dtype"] = str(torch.get_default_dtype()).partition(".")[2]
        found["use_deterministic_algorithms"] = (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        with suppress(RuntimeError):  # It refuses after a script has used the newer settings.
            found["set_float32_matmul_precision"] = torch.get_float32_matmul_precision()
        for name in _BACKEND_SETTINGS:
            # Not every release has each. Some refuse an unknown name with an assertion.
            with suppress(AssertionError, AttributeError, RuntimeError):
                found[name] = functools.reduce(getattr, name.split("."), torch.backends)
        for name in _ATTENTION_KERNELS:
            with suppress(AttributeError):
                found[name] = getattr(torch.backends.cuda, f"{name}_enabled")()
        found["set_num_threads"] = torch.get_num_threads()
        found["set_printoptions"] = dict(vars(torch._tensor_str.PRINT_OPTS))
        found["set_anomaly_enabled"] = torch.is_anomaly_enabled()
        with suppress(AttributeError):  # `get_default_device` would start CUDA.
            found["set_default_device"] = str(torch._GLOBAL_DEVICE_CONTEXT.device_context.device)
        return found

    def set_preference(self, name: str, value: Any) -> None:
        torch = self.module
        if name == "set_default_dtype":
            torch.set_default_dtype(getattr(torch, value))
        elif name == "use_deterministic_algorithms":
            torch.use_deterministic_algorithms(value[0], warn_only=value[1])
        elif name == "set_num_threads":  # A script may set OMP_NUM_THREADS for its tasks alone.
            torch.set_num_threads(min(value, torch.get_num_threads()))
        elif name == "set_printoptions":
            torch.set_printoptions(**value)
        elif name in _BACKEND_SETTINGS:
            *owners, attribute = name.split(".")
            setattr(functools.reduce(getattr, owners, torch.backends), attribute, value)
        elif name in _ATTENTION_KERNELS:
            getattr(torch.backends.cuda, f"enable_{name}")(value)
        else:
            getattr(torch, name)(value)

    def on_host(self, thing: Any) -> Any:
        is_tensor = type(thing) is self.module.Tensor  # A parameter is pickled through one.
        return thing.detach().cpu() if is_tensor and thing.is_cuda else None

    def free_cache(self) -> None:
        self.module.cuda.empty_cache()

    def start(self, ordinal: int) -> None:
        torch = importlib.import_module("torch")
        if torch.version.cuda:
            torch.cuda.init()

    def device(self, ordinal: int | None) -> Any:
        return importlib.import_module("torch").device(
            "cpu" if ordinal is None else f"cuda:{ordinal}"
        )

    def _lazy_init(self, original: Callable[[], None]) -> None:
        if not self.module.cuda._initialized and not driver.started():
            self.cap()  # The last moment at which a pin that was overwritten can be put back.
        original()

    def _memory_info(self, original: Callable[[int], Any], ordinal: int) -> tuple[int, int]:
        card = original(ordinal)
        own_limit = self._users_fractions.get(ordinal, 1) * card[1]
        free, total = self.reported_memory(ordinal, card, own_limit)
        return free, max(total, min(_LEAST_TOTAL, card[1]))

    def _total_memory(self, properties: Any, total: int) -> int:
        """Return the size to report for the GPU that *properties* describes.

        PyTorch has one such object for each GPU, which does not know its own number.
        """
        cuda = self.module.cuda
        for ordinal in range(len(driver.visible())):
            if cuda._get_device_properties(ordinal) is properties:
                return self.reported_total(ordinal) or total
        return total

    def _reset_peak(self, original: Callable[[int], None], ordinal: int) -> None:
        self.update_marks()
        original(ordinal)

    def _check_caching(self) -> None:
        """Warn if the caching allocator is turned off.

        Up to release 2.6, any value of the variable turns it off, even "0".
        """
        value = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING")
        release = tuple(map(int, re.findall(r"\d+", str(self.module.__version__))[:2]))
        if value is not None and (value not in ("", "0") or release < (2, 7)):
            self.uncapped(
                f"PYTORCH_NO_CUDA_MEMORY_CACHING={value!r} turns off the allocator that counts. "
                "Unset it."
            )

    def _on_start(self) -> None:
        self._queued = False
        if not self.attached:
            return
        cap = self.cap()
        if cap:
            self._check_caching()  # The script may have set it since the import.
            self._set_limits(cap)

    def _set_limits(self, cap: Cap) -> None:
        if self._original_setter is None:
            return
        # Older releases make a context wherever a fraction is set. Each rank of a job would then
        # have one on every GPU, and with the GPUs to itself the job has no neighbour to protect.
        skip_other_gpus = cap.sole and len(cap.each()) > 1
        for ordinal, limit in cap.each():
            if skip_other_gpus and ordinal not in self._in_force and ordinal != cap.own:
                continue
            try:
                self._read_users_fraction(ordinal)
                users_fraction = self._users_fractions.get(ordinal, 1.0)
                self._set_fraction(ordinal, min(users_fraction, limit / cap.totals[ordinal]))
            except RuntimeError as error:
                self.uncapped(f"its allocator refused the limit ({error}).")
                continue
            if self.held(ordinal) > limit:
                self.module.cuda.empty_cache()
                if self.held(ordinal) > limit:
                    self.warn(
                        f"PyTorch already holds more than its cap of {limit / 2**30:.1f} GiB."
                    )
            elif cap.preallocate and cap.own in (None, ordinal):
                self._preallocate(ordinal, int(self._in_force[ordinal] * cap.totals[ordinal]))

    def _preallocate(self, ordinal: int, limit: int) -> None:
        """Fill the cache with one block, which does not count towards the job's peak."""
        size = warm_block(limit, self.held(ordinal))
        self.update_marks()
        marks = dict(self.marks)
        self.module.empty(size, dtype=self.module.uint8, device=f"cuda:{ordinal}")
        self.module.cuda.reset_peak_memory_stats(ordinal)
        self.marks = marks

    def _read_users_fraction(self, ordinal: int) -> None:
        """Record a fraction that comes from the allocator's settings, or from before the claim."""
        get_fraction = getattr(self.module.cuda, "get_per_process_memory_fraction", None)
        if get_fraction and ordinal not in self._in_force:
            self._users_fractions.setdefault(ordinal, get_fraction(ordinal))

    def _set_fraction(self, ordinal: int, fraction: float) -> None:
        cuda = self.module.cuda
        before = cuda.current_device()
        self._original_setter(fraction, ordinal)
        if cuda.current_device() != before:  # Older releases leave the device selected.
            cuda.set_device(before)
        self._in_force[ordinal] = fraction

    def _set_users_fraction(
        self, original: Callable[..., None], fraction: float, device: Any = None
    ) -> None:
        """Stand in for PyTorch's setter. A script may lower the cap with it, but not lift it."""
        cap = self.cap()
        if cap and cap.reported and fraction > 1:  # Worked out from the total that we report.
            fraction = 1.0
        original(fraction, device)
        ordinal = self.module.cuda._utils._get_device_index(device, optional=True)
        self._clamp_users_fraction(ordinal, fraction)

    def _clamp_users_fraction(self, ordinal: int, fraction: float) -> None:
        """Record the fraction that a script has set, and lower it to the cap if it is above."""
        self._users_fractions[ordinal] = self._in_force[ordinal] = fraction
        cap = self.cap()
        if cap is None:
            return
        limit = dict(cap.each()).get(ordinal)
        if limit is not None and fraction > limit / cap.totals[ordinal]:
            self._set_fraction(ordinal, limit / cap.totals[ordinal])
            self.warn(
                f"set_per_process_memory_fraction({fraction}) is more than the budget; "
                f"PyTorch stays capped at {limit / 2**30:.1f} GiB."
            )
