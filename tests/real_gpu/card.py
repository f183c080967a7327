"""The real card, as NVML sees it, and the code that each framework runs on it."""

import functools
import threading

import pynvml

#: Each defines `product()`, a checked matrix product, and `block(nbytes)`.
FRAMEWORKS = {
    "torch": """
import torch
def product():
    a = torch.ones(512, 512, device="cuda")
    return float((a @ a)[0, 0]) == 512
def block(nbytes):
    return torch.zeros(nbytes, dtype=torch.uint8, device="cuda")
Full = torch.cuda.OutOfMemoryError
""",
    "cupy": """
import cupy
def product():
    a = cupy.ones((512, 512), "float32")
    return float((a @ a)[0, 0]) == 512
def block(nbytes):
    return cupy.zeros(nbytes, "uint8")
Full = cupy.cuda.memory.OutOfMemoryError
""",
    "jax": """
import jax
def product():
    a = jax.numpy.ones((512, 512))
    return float((a @ a)[0, 0]) == 512 and a.device.platform == "gpu"
def block(nbytes):
    return jax.numpy.zeros(nbytes, "uint8").block_until_ready()
Full = (jax.errors.JaxRuntimeError, ValueError)
""",
}
FILL = """
def fill():
    global blocks
    blocks = []
    try:
        while True:
            blocks.append(block(2**26))
    except Full:
        return len(blocks) * 2**26
"""


@functools.cache
def handle():
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(0)


def capacity():
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle(), pynvml.nvmlMemory_v2)
    return memory.total - memory.reserved


def processes():
    return {p.pid: p.usedGpuMemory for p in pynvml.nvmlDeviceGetComputeRunningProcesses(handle())}


class Meter:
    """Samples NVML every few milliseconds: each process's peak, and the most at one time."""

    def __enter__(self):
        self.peaks, self.most = {}, 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample)
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._stop.set()
        self._thread.join()

    def _sample(self):
        while True:
            last = self._stop.wait(0.003)
            now = processes()
            self.most = max(self.most, len(now))
            for pid, used in now.items():
                self.peaks[pid] = max(self.peaks.get(pid, 0), used)
            if last:
                return
