"""The GPUs, through NVML. No other module imports ``pynvml``, and `facts` checks its answers."""

import functools
import importlib
import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from .. import _schedulers
from .._caps import driver
from .._core.model import Card, Process, Reading
from .._os.native import system
from ..errors import NoGpuError
from . import attribution, facts
from .gpus import Gpus

try:
    pynvml: Any = importlib.import_module("pynvml")
except (ImportError, SyntaxError):  # Removing a rival package removes the file that they shared.
    pynvml = None

# NVML's own constants. A rival `pynvml` may lack them.
_NOT_SUPPORTED, _NOT_FOUND = 3, 6
_NVLINK, _P2P_OK, _BEHIND_PCIE_SWITCHES = 2, 0, 20
_MOST_DEVICES = 1024
#: Not every exception, since one may come from an alarm of the user's.
_FAILED_CONVERSIONS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    TypeError,
    ValueError,
)

_NO_DRIVER = "Install NVIDIA's driver, or start the container with `--gpus all`."
_INIT_FAILURES = {
    12: (  # NVML_ERROR_LIBRARY_NOT_FOUND
        "no_driver",
        "No NVIDIA driver was found: its management library (NVML) cannot be loaded.",
        _NO_DRIVER,
    ),
    9: (  # NVML_ERROR_DRIVER_NOT_LOADED
        "no_driver",
        "The NVIDIA driver is installed, but its kernel module is not loaded.",
        "Check `nvidia-smi`. After a kernel update the module may need to be built again.",
    ),
    18: (  # NVML_ERROR_LIB_RM_VERSION_MISMATCH
        "driver_mismatch",
        "Driver/library version mismatch: NVIDIA's libraries and kernel module differ in version.",
        "The driver was probably upgraded since the machine started: reboot, or reload the module.",
    ),
    4: (  # NVML_ERROR_NO_PERMISSION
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
    """Send a method's calls through the relay while this process is parked.

    Every method that calls the driver needs this.
    """

    @functools.wraps(method)
    def call(self: Gpus, *arguments: object) -> Any:
        relay = self.relay
        return relay(method.__name__, *arguments) if relay else method(self, *arguments)

    return cast(_Method, call)


class Nvml(Gpus):
    """The machine's real GPUs."""

    simulated = False

    def __init__(self) -> None:
        self._pid: int | None = None
        self._handles: dict[str, Any] = {}
        self._known: dict[str, Card] = {}
        #: For a GPU whose memory the operating system manages, its NUMA node.
        self._nodes: dict[str, int | None] = {}
        self._distances: dict[tuple[str, str], int] = {}

    @_relayed
    def cards(self) -> list[Card]:
        self._start()
        answer = _ask("DeviceGetCount")
        if (count := facts.number(answer, 0, _MOST_DEVICES)) is None:
            raise _unavailable(answer)
        found = [card for index in range(count) for card in self._cards_at(index)]
        uuids = Counter(card.uuid for card in found)
        buses = Counter(bus for _, bus in {(card.index, card.bus) for card in found})
        found = [card._replace(bus=None) if buses[card.bus] > 1 else card for card in found]
        return [
            _faulty(card.index, "it has the UUID of another GPU") if uuids[card.uuid] > 1 else card
            for card in found
        ]

    @_relayed
    def read(self, card: Card) -> Reading | None:
        handle = self._handles.get(card.uuid)
        if card.fault or handle is None:
            return None
        listed = _processes(handle, card.memory)
        itemised = listed is not None and all(p.memory is not None for p in listed)
        held = sum(p.memory or 0 for p in listed or ())
        memory, unified = _memory(handle, held)
        if memory is None:
            return None
        if (node := self._nodes.get(card.uuid)) is not None:
            from .._os import ram

            # Linux keeps files in this GPU's memory, and gives way as soon as a job needs it.
            cache = ram.file_cache(node)
            if cache is None:  # Then only a complete list of the processes tells what is in use.
                cache = memory.used if itemised and system.on_host() else 0
            memory = memory._replace(used=min(memory.used, max(held, memory.used - cache)))
        # A slice has no compute mode of its own, and is shared whatever its GPU's is.
        mode = facts.mode(None if card.parent else _ask("DeviceGetComputeMode", handle))
        reading = Reading(card, *memory, mode, listed or (), unified=unified)
        if itemised and attribution.pids_are_ours(reading):
            return reading
        active = _ask("DeviceGetDisplayActive", handle)
        # WSL can say neither who uses the card nor that Windows draws its desktop on it.
        is_wsl = not itemised and not card.parent and isinstance(active, pynvml.NVMLError)
        return reading._replace(itemised=False, screen=is_wsl or bool(facts.flag(active)))

    def inherited(self, cards: Sequence[Card]) -> Sequence[Card]:
        return _schedulers.inherited(cards)

    def bound(self, cards: Sequence[Card]) -> list[Card] | None:
        return _schedulers.named(driver.visible(), cards) if driver.started() else None

    @_relayed
    def working(self, card: Card, since: float) -> dict[int, float] | None:
        samples = _ask("DeviceGetProcessUtilization", self._handles[card.uuid], int(since * 1e6))
        return {} if _code(samples) == _NOT_FOUND else facts.working(samples)

    @_relayed
    def is_persistent(self, card: Card) -> bool:
        return bool(facts.flag(_ask("DeviceGetPersistenceMode", self._handles[card.uuid])))

    @_relayed
    def distance(self, a: str, b: str) -> int:
        pair = min(a, b), max(a, b)
        if pair not in self._distances:
            handles = self._handles[a], self._handles[b]
            link = facts.number(_ask("DeviceGetP2PStatus", *handles, _NVLINK), _P2P_OK, _P2P_OK)
            ancestor = _ask("DeviceGetTopologyCommonAncestor", *handles)
            switched = facts.number(ancestor, 0, _BEHIND_PCIE_SWITCHES) is not None
            if link == _P2P_OK:
                self._distances[pair] = 0
            else:
                self._distances[pair] = 1 if switched else 2
        return self._distances[pair]

    @_relayed
    def driver_version(self) -> str | None:
        return facts.driver_version(_ask("SystemGetDriverVersion"))

    @_relayed
    def driver_cuda(self) -> tuple[int, int] | None:
        """Ask the newer form of the query first, as it knows of forward-compatibility packages."""
        newer = facts.cuda_version(_ask("SystemGetCudaDriverVersion_v2"))
        return newer or facts.cuda_version(_ask("SystemGetCudaDriverVersion"))

    def _start(self) -> None:
        _check_module("NVMLError")
        if self._pid != os.getpid():  # A forked child has to start NVML anew.
            if isinstance(error := _ask("Init"), Exception):
                raise _unavailable(error)
            self._pid = os.getpid()
        # Only now, since an old module does no harm on a machine that has no driver.
        _check_module("nvmlMemory_v2", "nvmlDeviceGetMigMode")

    def _cards_at(self, index: int) -> list[Card]:
        handle = _ask("DeviceGetHandleByIndex", index)
        answer = handle if isinstance(handle, Exception) else _ask("DeviceGetUUID", handle)
        if (uuid := facts.uuid(answer)) is None:  # One bad card must not hide the good ones.
            why = f"NVML says: {answer}" if _code(answer) else "NVML gives it no valid UUID"
            return [_faulty(index, why)]
        self._handles[uuid] = handle
        if uuid not in self._known:
            self._known[uuid] = _describe(index, uuid, handle)
            self._nodes[uuid] = facts.number(_ask("DeviceGetNumaNodeId", handle), 0, 1023)
        card = self._known[uuid]._replace(index=index)
        is_sliced = facts.flag(facts.first(_ask("DeviceGetMigMode", handle)))
        return self._slices(card, handle) if is_sliced else [card]

    def _slices(self, gpu: Card, handle: Any) -> list[Card]:
        slices: dict[int | None, Card] = {}
        for number in range(facts.number(_ask("DeviceGetMaxMigDeviceCount", handle), 0, 64) or 0):
            part = _ask("DeviceGetMigDeviceHandleByIndex", handle, number)
            if isinstance(part, Exception) or not (uuid := facts.uuid(_ask("DeviceGetUUID", part))):
                continue
            self._handles[uuid] = part
            name = facts.name(_ask("DeviceGetName", part)) or gpu.name
            # Compute instances of one GPU instance share its memory: offering each would hand the
            # same bytes out twice.
            instance = facts.number(_ask("DeviceGetGpuInstanceId", part), 0, 2**16)
            slices.setdefault(instance, gpu._replace(uuid=uuid, name=name, parent=gpu.uuid))
        return list(slices.values()) or [gpu._replace(fault="it is in MIG mode and has no slices")]


def _ask(query: str, *arguments: object) -> object:
    """Call NVML, and return its answer or the error.

    `pynvml` itself can fail on an answer, as on a name's encoding.
    """
    try:
        return getattr(pynvml, f"nvml{query}")(*arguments)
    except (pynvml.NVMLError, *_FAILED_CONVERSIONS) as error:
        return error.with_traceback(None)


def _code(answer: object) -> int | None:
    return answer.value if isinstance(answer, pynvml.NVMLError) else None


def _check_module(*needed: str) -> None:
    if not all(hasattr(pynvml, name) for name in needed):
        where = getattr(pynvml, "__file__", None)
        state = f"an old one, from {where}" if where else "missing or broken"
        raise Unavailable(
            "library_mismatch",
            f"The module pynvml is {state}. "
            "The packages nvidia-ml-py3 and pynvml overwrite the one that NVIDIA makes.",
            "Run `pip uninstall nvidia-ml-py3 pynvml`, and then "
            "`pip install --force-reinstall nvidia-ml-py`.",
        )


def _unavailable(answer: object) -> Unavailable:
    why = answer if isinstance(answer, Exception) else "its count of the GPUs is impossible"
    other = ("no_access", f"NVML cannot start: {why}.", "Check that `nvidia-smi` works.")
    return Unavailable(*_INIT_FAILURES.get(_code(answer) or 0, other))


def _faulty(index: int, why: str) -> Card:
    return Card(index, f"unknown-{index}", "unknown", fault=why)


def _describe(index: int, uuid: str, handle: Any) -> Card:
    return Card(
        index,
        uuid,
        # Cards with no name must not pass for cards of one model.
        name=facts.name(_ask("DeviceGetName", handle)) or f"NVIDIA GPU {index}",
        bus=facts.bus(_ask("DeviceGetPciInfo", handle)),
        capability=facts.capability(_ask("DeviceGetCudaComputeCapability", handle)),
        memory=facts.total(_ask("DeviceGetMemoryInfo", handle)),
    )


def _memory(handle: Any, listed: int) -> tuple[facts.Memory | None, bool]:
    """Return a card's memory figures, and whether that memory is the host's."""
    newer = _ask("DeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2)
    if found := facts.memory(newer, has_reserve=True, listed=listed):
        return found, False
    older = _ask("DeviceGetMemoryInfo", handle)
    if not _code(newer) or _code(older) != _NOT_SUPPORTED:
        return facts.memory(older, has_reserve=False, listed=listed), False
    import psutil

    host = psutil.virtual_memory()
    return facts.system_memory(host.total, host.available), True


def _processes(handle: Any, most: int | None) -> tuple[Process, ...] | None:
    computing = _listing("Compute", handle, most)
    if computing is None:
        return None
    return facts.processes(computing, _listing("Graphics", handle, most) or ())


def _listing(kind: str, handle: Any, most: int | None) -> list[Process] | None:
    # The newest form comes twice, since it fails if many processes start while it is reading.
    for version in ("v3", "v3", "v2"):
        listed = facts.entries(_ask(f"DeviceGet{kind}RunningProcesses_{version}", handle), most)
        if listed is not None:
            return listed
    return None
