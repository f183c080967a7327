"""Describe a machine's GPUs, and watch what processes do to them."""

import collections
import dataclasses
import hashlib
import os
import uuid
from pathlib import Path

from . import GiB, MiB, build
from .state import MAX_DEVICES, VARIABLE, State

_MODES = {"default": 0, "prohibited": 2, "exclusive": 3}
_PIDS = {"host": 0, "hidden": 1, "foreign": 2}
_COMMANDS = {"Lock": 2, "Checkpoint": 3, "Restore": 4, "Unlock": 5}
_MOMENTS = {"before": 0, "during": 1, "after": 2}
_NONE = -1
_HOST_NAMESPACE = 0xEFFFFFFC


@dataclasses.dataclass(frozen=True)
class Gpu:
    """One card. Sizes are in bytes."""

    memory: int = 24 * GiB
    name: str = "Stand-in RTX"
    reserved: int = 256 * MiB
    capability: tuple[int, int] = (8, 6)
    #: "default", "exclusive" or "prohibited".
    mode: str = "default"
    #: What a graphics process holds.
    display: int = 0
    #: CUDA's default order is highest speed first, and NVML's order among equals.
    speed: int = 0
    #: Fallen off the bus: NVML counts it but cannot open it, and CUDA does not list it.
    lost: bool = False
    #: Shares the host's memory, so NVML cannot report any.
    unified: bool = False
    #: If it is a NUMA node, as on a GH200, what Linux keeps there until a job needs the room.
    file_cache: int | None = None
    #: What CUDA adds to the total, and NVML does not.
    borrowed: int = 0
    #: Its UUID has no prefix, and it is on no bus.
    jetson: bool = False
    #: The sizes of its MIG slices.
    mig: tuple[int, ...] = ()
    #: Cards with the same number are joined by NVLink.
    nvlink: int | None = None
    #: Cards with the same number sit behind one PCIe switch.
    switch: int | None = None


class Machine:
    """GPUs shared by every process that is started with `env`.

    Where a method takes `gpu`, it is an NVML index or the UUID of a card or a slice. A card in
    MIG mode stands for all its slices.

    Args:
        folder: Holds the state file. Other Unix users need the right to pass through it.
        gpus: The cards, in NVML's order.
        context: The memory that a CUDA context takes.
        pids: What NVML's process lists show: "host" (true PIDs), "hidden" (nothing) or
            "foreign" (numbers that match no process), the last two as in a container.
        process_list: If false, the process lists are not supported.
        process_memory: If false, the lists give no sizes, as on Windows.
        init_error: An NVML code for `nvmlInit` to return; `cuInit` then fails too.
        cuda_error: A CUDA code for `cuInit` alone to return.
        wide_entries: Whether a process takes 32 bytes in the lists, as with early 535 drivers.
        driver: The driver's version.
        cuda: The newest CUDA that the driver supports.
        linger: Seconds for which a dead process's memory stays in use, listed under no PID.
        missing: NVML symbols that the library does not export, as on an old driver.
        unsupported: NVML symbols that return NOT_SUPPORTED.
        runtime: Also stand in for the CUDA runtime, so that the real TensorFlow and PyTorch can
            allocate. They cannot compute: no kernel runs, and device memory has no contents.
            A server that would listen on every address then listens on loopback only.
        parking: The seconds that a checkpoint or a restore takes. With None the driver has neither.
        yama: Whether a process can be traced only if it has allowed that, as with ptrace_scope=1.
        seed: Gives the cards other UUIDs.
    """

    def __init__(
        self,
        folder,
        gpus,
        *,
        context=500 * MiB,
        pids="host",
        process_list=True,
        process_memory=True,
        init_error=0,
        cuda_error=0,
        wide_entries=False,
        driver="580.95.05",
        cuda=13000,
        linger=0.0,
        missing=(),
        unsupported=(),
        runtime=False,
        parking=None,
        yama=False,
        seed=b"",
    ):
        self._seed = seed
        self.gpus = list(gpus)
        if sum(1 + len(gpu.mig) for gpu in self.gpus) > MAX_DEVICES:
            raise ValueError(f"a machine has at most {MAX_DEVICES} cards and slices")
        folder = Path(folder).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        # A name of its own, so that a second machine in this folder cannot disturb the first.
        path = folder / f"standin-{uuid.uuid4().hex[:8]}.state"
        self._state = State(path)

        header = self._header = self._state.header
        header.gpu_count = len(self.gpus)
        header.context_bytes = context
        header.pids = _PIDS[pids]
        header.process_list = process_list
        header.process_memory = process_memory
        header.init_error = init_error
        header.cuda_error = cuda_error
        header.wide_entries = wide_entries
        header.driver = driver.encode()
        header.cuda_version = cuda
        header.linger_ns = int(linger * 1e9)
        header.checkpoint_us = _NONE if parking is None else int(parking * 1e6)
        header.unsupported = "".join(f"<{name}>" for name in unsupported).encode()

        self.uuids = [self._add(gpu) for gpu in self.gpus]
        for index, gpu in enumerate(self.gpus):
            for size in gpu.mig:
                name = f"{gpu.name} MIG {round(size / GiB)}gb"
                piece = Gpu(size, name, reserved=0, capability=gpu.capability, mode=gpu.mode)
                self._add(piece, parent=index)

        self.env = {VARIABLE: str(path)}
        if runtime:
            libraries = build.runtime()
            self._prepend("LD_LIBRARY_PATH", libraries)
            self._prepend("LD_PRELOAD", libraries / build.PRELOAD)
        self._prepend("LD_LIBRARY_PATH", build.driver(missing))
        if yama:
            (folder / "yama").mkdir()
            self.env["STANDIN_YAMA"] = str(folder / "yama")
            self._prepend("LD_PRELOAD", build.driver() / build.YAMA)
        if (namespace := os.stat("/proc/self/ns/pid").st_ino) != _HOST_NAMESPACE:
            self.env["STANDIN_PID_NAMESPACE"] = str(namespace)
            self._prepend("LD_PRELOAD", build.driver() / build.HOST_PIDS)

    @property
    def refusals(self):
        """How many allocations and contexts were refused for memory or for exclusive mode."""
        return self._header.refusals

    @property
    def parks(self):
        """How many times a process's memory has been moved to the host."""
        return self._header.parks

    @property
    def traps(self):
        """How many processes were destroyed by a restore without room, or a call while parked."""
        return self._header.traps

    def stall(self, moment, command):
        """Stand still "before", "during" or "after" a call such as "Lock", until `go_on`."""
        self._header.stalled = 0
        self._header.stall_moment = _MOMENTS[moment]
        self._header.stall_command = _COMMANDS[command]

    @property
    def is_stalled(self):
        return bool(self._header.stalled)

    def go_on(self):
        self._header.stall_command = 0

    def slices(self, gpu):
        """The UUIDs of a card's MIG slices."""
        return [self._header.devices[i].uuid.decode() for i in self._family(gpu)[1:]]

    def used(self, gpu):
        """Bytes in use now: the display's included, the driver's reserve not."""
        held = sum(size for _, size in self._state.holders(self._family(gpu)))
        return held + self._device(gpu).display

    def peak(self, gpu):
        """The most that `used` has been."""
        return max(self._device(gpu).peak, self.used(gpu))

    def processes(self, gpu):
        """Bytes by PID for each live process with a context, whatever NVML is set to show."""
        sizes = collections.Counter()
        for pid, size in self._state.holders(self._family(gpu)):
            if pid is not None:
                sizes[pid] += size
        return dict(sizes)

    def is_locked(self, pid):
        return self._state.is_locked(pid)

    def lose(self, gpu):
        """Make a card fall off the bus."""
        for index in self._family(gpu):
            self._header.devices[index].lost = True

    def start_driver(self):
        """Take back `init_error`."""
        self._header.init_error = 0

    def set_mode(self, gpu, mode):
        self._device(gpu).mode = _MODES[mode]

    def set_display(self, gpu, nbytes):
        """Change what the graphics process holds."""
        device = self._device(gpu)
        device.peak = self.peak(gpu)
        device.display = nbytes
        device.peak = self.peak(gpu)

    def _prepend(self, variable, path):
        rest = self.env.get(variable, os.environ.get(variable))
        self.env[variable] = f"{path}{os.pathsep}{rest}" if rest else str(path)

    def _add(self, gpu, parent=_NONE):
        index = self._header.device_count
        self._header.device_count += 1
        device = self._header.devices[index]
        device.uuid = f"{'GPU' if parent == _NONE else 'MIG'}-{_uuid(index, self._seed)}".encode()
        device.name = gpu.name.encode(errors="surrogateescape")
        device.file_cache = _NONE if gpu.file_cache is None else gpu.file_cache
        device.borrowed = gpu.borrowed
        device.jetson = gpu.jetson
        device.memory = gpu.memory
        device.reserved = gpu.reserved
        device.major, device.minor = gpu.capability
        device.mode = _MODES[gpu.mode]
        device.display = gpu.display
        device.speed = gpu.speed
        device.lost = gpu.lost
        device.unified = gpu.unified
        device.parent = parent
        device.slices = len(gpu.mig)
        device.nvlink = _NONE if gpu.nvlink is None else gpu.nvlink
        device.pcie_switch = _NONE if gpu.switch is None else gpu.switch
        return device.uuid.decode()

    def _device(self, gpu):
        return self._header.devices[self._family(gpu)[0]]

    def _family(self, gpu):
        """The position of `gpu` in the state file, followed by those of its slices."""
        devices = self._header.devices[: self._header.device_count]
        wanted = gpu if isinstance(gpu, str) else self.uuids[gpu]
        index = [device.uuid.decode() for device in devices].index(wanted)
        return [index, *(i for i, device in enumerate(devices) if device.parent == index)]


def _uuid(index, seed):
    # The first character tells up to 15 cards apart. The second keeps a UUID that has lost its
    # prefix from reading as a valid index, and the order is not NVML's, so that sorting shows.
    lead = "c3f81a6e5b92d74"[index % 15] + str(index // 15 + 1)
    return uuid.UUID(lead + hashlib.sha256(seed + b"%d" % index).hexdigest()[:30])
