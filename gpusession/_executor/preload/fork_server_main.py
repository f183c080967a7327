"""The process that imports modules once, and forks a worker for each task. It holds no lease."""

import ctypes
import fcntl
import gc
import importlib
import itertools
import os
import stat
import sys
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from ..._caps import driver
from ..._caps.frameworks import ADAPTERS
from ..._caps.import_hook import real_module
from ..._os.channel import Channel
from .. import worker_main
from ..lifeline import die_with_launcher
from . import quick_exit
from .messages import Fork, Loaded, Preload, Reap
from .seeds import Seeds

assert sys.platform == "linux"

#: What every worker imports on its way to a task, and after it.
_OURS = (
    "platformdirs",
    "gpusession._executor.pickling",
    "gpusession._executor.sending.children",
    "gpusession._executor.setup.snapshot",
)
_CUDNN_PARTS = "graph", "heuristic", "engines_precompiled", "engines_runtime_compiled"
#: New objects between two garbage collections, during the imports.
_RARELY = 2_000_003
#: This allocator's thread starts again by itself in a fork.
_HARMLESS_THREAD = "jemalloc_bg_thd"


def serve(channel_fd: str, lifeline: str) -> None:
    die_with_launcher(int(lifeline))
    channel = Channel(int(channel_fd))
    preload = channel.receive()
    if not isinstance(preload, Preload):
        return
    sys.path[:], sys.argv[:] = preload.settings.path, preload.settings.argv
    seeds = Seeds()
    with seeds.watching(), _few_collections():
        obstacle = _import_all([*preload.modules, *_OURS])
    preloaded = _additions_to(preload.settings.path)
    files = quick_exit.writable_files()
    quick_exit.flush(files)  # Or each worker would write the same again.
    gc.freeze()  # A collection in a worker would copy every page.
    channel.send(Loaded(obstacle, has_jax=real_module("jax") is not None))
    while isinstance(order := channel.receive(), Fork | Reap):
        if isinstance(order, Reap):
            channel.send(os.waitstatus_to_exitcode(os.waitpid(order.pid, 0)[1]))
            continue
        received, pid = channel.receive_descriptors(), None
        with suppress(OSError):  # A cold start will meet the same error, and report it.
            os.chdir(order.settings.folder or ".")
            pid = os.fork()
        if pid == 0:
            os.close(int(lifeline))
            seeds.renew()
            _take_over(order, received[3:], preload.settings.env)
            worker_main.serve(*received[:3], preloaded=preloaded)
            quick_exit.leave(files)
        for fd in received:
            os.close(fd)
        channel.send(pid)
    quick_exit.leave(files)


def _additions_to(path: Sequence[str]) -> worker_main.PreloadedPath:
    added = [entry for entry in sys.path if entry not in path]
    before = list(itertools.takewhile(added.__contains__, sys.path))
    return worker_main.PreloadedPath(before, added[len(before) :])


def _take_over(order: Fork, streams: list[int], env_of_preload: Mapping[str, str]) -> None:
    """Gives a new fork what a cold start would have from its launcher."""
    os.setsid()
    # What they clear away, such as a module's temporary folder, is the later tasks' too.
    for finalizer in list(vars(weakref.finalize)["_registry"]):
        finalizer.detach()
    for stream, fd in zip(order.streams, streams, strict=True):
        os.dup2(fd, stream)
        os.close(fd)
    # Only the difference, so that what the imports have set is kept.
    os.environ.update(order.settings.env.items() - env_of_preload.items())
    for name in env_of_preload.keys() - order.settings.env.keys():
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
    """Returns the reason if this process must not be forked."""
    files = _shared_files()
    for name in modules:
        try:
            importlib.import_module(name)
        except BaseException as error:
            return f"importing {name} raised {error!r}"
        if name in ADAPTERS:
            for later in ADAPTERS[name].first_step_imports:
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
    """Loads the libraries that cuDNN 9 would otherwise load at each task's first convolution."""
    for folder, name in map(os.path.split, _mapped_files()):
        if name.startswith("libcudnn.so.9"):
            for part in _CUDNN_PARTS:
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
    """Returns the sockets, and the files whose position one task would move for all."""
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
