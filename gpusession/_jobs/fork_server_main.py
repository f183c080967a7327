"""The process that imports modules once, and forks a worker for each task. It holds no lease."""

import ctypes
import fcntl
import gc
import importlib
import os
import stat
import sys
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from .._caps import driver
from .._caps.frameworks import ADAPTERS
from . import quick_exit, worker_main
from .messages import Channel, Fork, Number, Preload, Ready, Reap, Unsafe
from .seeds import Seeds

assert sys.platform == "linux"

#: What every worker imports on its way to a task, and after it.
_OURS = (
    *("filelock", "gpusession._claim.lessons", "gpusession._history.record"),
    *("gpusession._jobs.aftermath", "gpusession._jobs.packing"),
)
_CUDNN_PARTS = "graph", "heuristic", "engines_precompiled", "engines_runtime_compiled"
#: New objects between two garbage collections, during the imports.
_RARELY = 2_000_003
#: This allocator's thread starts again by itself in a fork.
_HARMLESS_THREAD = "jemalloc_bg_thd"


def main(*fds: str) -> None:
    channel_fd, lifeline = map(int, fds)
    for fd in (channel_fd, lifeline):
        os.set_inheritable(fd, False)
    worker_main.die_with_launcher(lifeline)
    channel = Channel(channel_fd)
    if not isinstance(preload := channel.hear(), Preload):
        return
    sys.path[:], sys.argv[:] = preload.surroundings.path, preload.surroundings.argv
    seeds = Seeds()
    with seeds.watching(), _few_collections():
        why = _import_all([*preload.modules, *_OURS])
    added = [entry for entry in sys.path if entry not in preload.surroundings.path]
    first = sys.path[: next((n for n, e in enumerate(sys.path) if e not in added), 0)]
    quick_exit.flush(files := quick_exit.writable_files())  # Or each worker would write it again.
    gc.freeze()  # A collection in a worker would copy every page.
    channel.tell(Unsafe(why) if why else Ready({}))
    while isinstance(order := channel.hear(), Fork | Reap):
        if isinstance(order, Reap):
            channel.tell(Number(os.waitstatus_to_exitcode(os.waitpid(order.pid, 0)[1])))
            continue
        received, pid = channel.hear_descriptors(), None
        with suppress(OSError):  # A cold start will meet the same error, and report it.
            os.chdir(order.surroundings.folder or ".")
            pid = os.fork()
        if pid == 0:
            os.close(lifeline)
            seeds.renew()
            _take_over(order, received[3:], preload.surroundings.env)
            worker_main.serve(received[0], received[1], received[2], (first, added[len(first) :]))
            quick_exit.leave(files)
        for fd in received:
            os.close(fd)
        channel.tell(Number(pid))
    quick_exit.leave(files)


def _take_over(order: Fork, streams: list[int], env_of_preload: Mapping[str, str]) -> None:
    """In the fork: what a cold start would have from its launcher."""
    os.setsid()
    # What they clear away, such as a module's temporary folder, is the later tasks' too.
    for finalizer in list(vars(weakref.finalize)["_registry"]):
        finalizer.detach()
    for stream, fd in zip(order.streams, streams, strict=True):
        os.dup2(fd, stream)
        os.close(fd)
    # Only the difference, so that what the imports have set is kept.
    os.environ.update(order.surroundings.env.items() - env_of_preload.items())
    for name in env_of_preload.keys() - order.surroundings.env.keys():
        os.environ.pop(name, None)


@contextmanager
def _few_collections() -> Iterator[None]:
    """A sixth of PyTorch's import goes into searching for garbage, of which it makes little."""
    usual = gc.get_threshold()
    gc.set_threshold(_RARELY)
    yield
    if gc.get_threshold()[0] == _RARELY:  # Otherwise a module has chosen its own.
        gc.set_threshold(usual[0])


def _import_all(modules: Sequence[str]) -> str | None:
    """Gives the reason if this process must not be forked."""
    files = _shared_files()
    for name in modules:
        try:
            importlib.import_module(name)
        except BaseException as error:
            return f"importing {name} raised {error!r}"
        for later in ADAPTERS[name].first_step_imports if name in ADAPTERS else ():
            with suppress(Exception):  # Not every release has it.
                importlib.import_module(later)
        _load_parts_of_cudnn()
        if driver.started():
            return f"importing {name} starts CUDA"
        if _has_threads():
            return f"importing {name} leaves a thread running, which a fork would lose"
        if _shared_files() - files:
            gc.collect()  # It may be garbage that holds the file.
        if opened := _shared_files() - files:
            return f"importing {name} leaves {min(opened)} open, which the tasks would share"
    return None


def _load_parts_of_cudnn() -> None:
    """cuDNN 9 would load them at each task's first convolution."""
    for folder, name in map(os.path.split, _mapped_files()):
        for part in _CUDNN_PARTS if name.startswith("libcudnn.so.9") else ():
            with suppress(OSError):
                ctypes.CDLL(f"{folder}/libcudnn_{part}.so.9")


def _has_threads() -> bool:
    if not _other_threads():
        return False
    if (pid := os.fork()) == 0:  # OpenBLAS ends its threads for a fork, and starts them when used.
        os._exit(0)
    os.waitpid(pid, 0)
    deadline = time.monotonic() + 0.5
    while _other_threads() and time.monotonic() < deadline:
        time.sleep(0.01)
    return _other_threads()


def _other_threads() -> bool:
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with suppress(OSError), open(f"/proc/self/task/{thread}/comm", "rb") as name:
            if name.read().strip() != _HARMLESS_THREAD.encode():
                return True
    return False


def _shared_files() -> set[str]:
    """Sockets, and files with a position that one task would move for all. A log is harmless."""
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            mode, appends = os.fstat(fd).st_mode, fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND
            if stat.S_ISSOCK(mode) or (stat.S_ISREG(mode) and not appends):
                found.add(os.readlink(f"/proc/self/fd/{fd}"))
    return found - _mapped_files()


def _mapped_files() -> set[str]:
    """Python keeps a file open while it is mapped, as for a data set, but never reads from it."""
    with open("/proc/self/maps", errors="replace") as maps:
        return {line.split(maxsplit=5)[-1].rstrip("\n") for line in maps}
