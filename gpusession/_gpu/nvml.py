"""The GPUs, through NVML. No other module imports ``pynvml``."""

import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

import pynvml

from .. import _schedulers
from .._caps import driver
from .._core.model import Card, Mode, Process, Reading
from .._core.sizes import MiB
from ..errors import NoGpuError
from . import attribution
from .gpus import Gpus

_MODES: dict[int | None, Mode] = {1: "exclusive", 2: "prohibited", 3: "exclusive"}
_NVLINK = 2  # NVML_P2P_CAPS_INDEX_NVLINK
#: The first memory query counts the driver's reserve as used, without saying how much it is.
_LARGEST_RESERVE = 640 * MiB
#: Desktop programs that encode video are listed as computing too. They hold less than a job would.
_LARGEST_DESKTOP_PROGRAM = 384 * MiB

_NO_DRIVER = "Install NVIDIA's driver, or start the container with `--gpus all`."
_INIT_FAILURES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "no_driver",
        "No NVIDIA driver was found: its management library (NVML) cannot be loaded.",
        _NO_DRIVER,
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: (
        "no_driver",
        "The NVIDIA driver is installed, but its kernel module is not loaded.",
        "Check `nvidia-smi`. After a kernel update the module may need to be built again.",
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "driver_mismatch",
        "Driver/library version mismatch: NVIDIA's libraries and kernel module differ in version.",
        "The driver was probably upgraded since the machine started: reboot, or reload the module.",
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: (
        "no_access",
        "This user may not open the NVIDIA driver.",
        "Check the permissions of /dev/nvidia*, and that this job was given a GPU.",
    ),
}


class Unavailable(Exception):
    """NVML did not start. `cause` is ``no_driver`` where the machine simply has no GPU."""

    def __init__(self, cause: str, problem: str, fix: str) -> None:
        self.cause = cause
        self.error = NoGpuError(problem, fix=fix)


_Method = TypeVar("_Method", bound=Callable[..., Any])


def _relayed(method: _Method) -> _Method:
    """Every method that calls the driver needs this."""

    @functools.wraps(method)
    def call(self: Gpus, *arguments: object) -> Any:
        relay = self.relay
        return relay(method.__name__, *arguments) if relay else method(self, *arguments)

    return cast(_Method, call)


class Nvml(Gpus):
    simulated = False

    def __init__(self) -> None:
        self._pid: int | None = None
        self._handles: dict[str, Any] = {}
        self._known: dict[str, Card] = {}
        self._distances: dict[tuple[str, str], int] = {}

    @_relayed
    def cards(self) -> list[Card]:
        self._start()
        try:
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            raise _unavailable(error) from None
        return [card for index in range(count) for card in self._cards_at(index)]

    @_relayed
    def read(self, card: Card) -> Reading | None:
        handle = self._handles.get(card.uuid)
        if card.fault or handle is None:
            return None
        listed = _processes(handle)
        itemised = listed is not None and all(p.memory is not None for p in listed)
        unified = False
        try:
            total, reserved, used = _memory(handle, sum(p.memory or 0 for p in listed or ()))
        except pynvml.NVMLError_NotSupported:
            (total, used), reserved, unified = _system_memory(), 0, True
        except pynvml.NVMLError:
            return None
        # A slice has no compute mode of its own, and is shared whatever its GPU's is.
        mode = None if card.parent else _optional(pynvml.nvmlDeviceGetComputeMode, handle)
        reading = Reading(
            card, total, reserved, used, _MODES.get(mode, "shared"), listed or (), unified=unified
        )
        if itemised and attribution.pids_are_ours(reading):
            return reading
        active = _optional(pynvml.nvmlDeviceGetDisplayActive, handle)
        # WSL can say neither who uses the card nor that Windows draws its desktop on it.
        screen = not itemised and not card.parent if active is None else bool(active)
        return reading._replace(itemised=False, screen=screen)

    def inherited(self, cards: Sequence[Card]) -> Sequence[Card]:
        return _schedulers.inherited(cards)

    def bound(self, cards: Sequence[Card]) -> list[Card] | None:
        return _schedulers.named(driver.visible(), cards) if driver.started() else None

    @_relayed
    def working(self, card: Card, since: float) -> dict[int, bool] | None:
        try:
            handle = self._handles[card.uuid]
            samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int(since * 1e6))
        except pynvml.NVMLError as error:
            return {} if error.value == pynvml.NVML_ERROR_NOT_FOUND else None
        busy = {s.pid for s in samples if s.smUtil or s.memUtil or s.encUtil or s.decUtil}
        return {sample.pid: sample.pid in busy for sample in samples}

    @_relayed
    def is_persistent(self, card: Card) -> bool:
        return bool(_optional(pynvml.nvmlDeviceGetPersistenceMode, self._handles[card.uuid]))

    @_relayed
    def distance(self, a: str, b: str) -> int:
        pair = min(a, b), max(a, b)
        if pair not in self._distances:
            handles = self._handles[a], self._handles[b]
            link = _optional(pynvml.nvmlDeviceGetP2PStatus, *handles, _NVLINK)
            ancestor = _optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, *handles)
            switched = ancestor is not None and ancestor <= pynvml.NVML_TOPOLOGY_MULTIPLE
            self._distances[pair] = 0 if link == pynvml.NVML_P2P_STATUS_OK else 1 if switched else 2
        return self._distances[pair]

    @_relayed
    def driver_version(self) -> str | None:
        version: str | None = _optional(pynvml.nvmlSystemGetDriverVersion)
        return version

    @_relayed
    def driver_cuda(self) -> tuple[int, int] | None:
        """The second form of the query knows of forward-compatibility packages."""
        queries = pynvml.nvmlSystemGetCudaDriverVersion_v2, pynvml.nvmlSystemGetCudaDriverVersion
        version = _optional(queries[0]) or _optional(queries[1])
        return (version // 1000, version % 1000 // 10) if version else None

    def _start(self) -> None:
        if "filelock" not in sys.modules:
            # The driver takes 17 ms to start, without the GIL. That pays for our slowest import.
            with suppress(RuntimeError):  # No thread can be started.
                (early := threading.Thread(target=_start_early, name="gpusession-nvml")).start()
                importlib.import_module("filelock")
                early.join()
        if self._pid != os.getpid():  # A forked child has to start NVML anew.
            try:
                pynvml.nvmlInit()
            except pynvml.NVMLError as error:
                raise _unavailable(error) from None
            self._pid = os.getpid()

    def _cards_at(self, index: int) -> list[Card]:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(handle)
            self._handles[uuid] = handle
            if uuid not in self._known:
                self._known[uuid] = _describe(index, uuid, handle)
            card = self._known[uuid]
            mig = _optional(pynvml.nvmlDeviceGetMigMode, handle)
            return self._slices(card, handle) if mig and mig[0] else [card]
        except pynvml.NVMLError as error:
            # One bad card must not hide the good ones.
            return [Card(index, f"unknown-{index}", "unknown", fault=f"NVML says: {error}")]

    def _slices(self, gpu: Card, handle: Any) -> list[Card]:
        slices: dict[object, Card] = {}
        for number in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            part = _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, number)
            if part is None:
                continue
            uuid = pynvml.nvmlDeviceGetUUID(part)
            self._handles[uuid] = part
            name = _optional(pynvml.nvmlDeviceGetName, part) or gpu.name
            # Compute instances of one GPU instance share its memory: offering each would hand the
            # same bytes out twice.
            instance = _optional(pynvml.nvmlDeviceGetGpuInstanceId, part)
            card = gpu._replace(uuid=uuid, name=name, parent=gpu.uuid)
            slices.setdefault(uuid if instance is None else instance, card)
        return list(slices.values()) or [gpu._replace(fault="it is in MIG mode and has no slices")]


def _start_early() -> None:
    """Any error comes again, in the thread that can report it."""
    with suppress(Exception):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            pynvml.nvmlDeviceGetHandleByIndex(index)


def _unavailable(error: Any) -> Unavailable:
    other = ("no_access", f"NVML cannot start: {error}.", "Check that `nvidia-smi` works.")
    return Unavailable(*_INIT_FAILURES.get(error.value, other))


def _optional(query: Callable[..., Any], *args: object) -> Any:
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None


def _describe(index: int, uuid: str, handle: Any) -> Card:
    pci = _optional(pynvml.nvmlDeviceGetPciInfo, handle)
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return Card(
        index,
        uuid,
        # Cards with no name must not pass for cards of one model.
        name=_optional(pynvml.nvmlDeviceGetName, handle) or f"NVIDIA GPU {index}",
        bus=pci and f"{pci.domain:08x}:{pci.bus:02x}:{pci.device:02x}",
        capability=_optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        memory=memory and memory.total,
    )


def _memory(handle: Any, listed: int) -> tuple[int, int, int]:
    """Total, reserved and used."""
    info = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    if info is not None:
        return info.total, info.reserved, info.used
    info = pynvml.nvmlDeviceGetMemoryInfo(handle)
    reserved = max(0, min(info.used - listed, _LARGEST_RESERVE))
    return info.total, reserved, info.used - reserved


def _system_memory() -> tuple[int, int]:
    """Total and used."""
    import psutil

    memory = psutil.virtual_memory()
    return memory.total, memory.total - memory.available


def _processes(handle: Any) -> tuple[Process, ...] | None:
    computing = _listing("Compute", handle)
    if computing is None:
        return None
    drawing = _listing("Graphics", handle) or []
    draws, computes = {p.pid for p in drawing}, {p.pid for p in computing}
    found = [Process(p.pid, p.usedGpuMemory, "display") for p in drawing if p.pid not in computes]
    for p in computing:
        desktop = p.pid in draws and (p.usedGpuMemory or 0) <= _LARGEST_DESKTOP_PROGRAM
        found.append(Process(p.pid, p.usedGpuMemory, "display" if desktop else "compute"))
    return tuple(found)


def _listing(kind: str, handle: Any) -> Any:
    # The newest form comes twice, since it fails if many processes start while it is reading.
    for version in ("v3", "v3", "v2"):
        query = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_{version}", None)
        listed = query and _optional(query, handle)
        if listed is not None:
            return listed
    return None
