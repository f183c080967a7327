"""Code of the user's that could run between cells. A notebook that has any is not parked."""

import asyncio
import functools
import re
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import psutil

#: The modules whose threads and callbacks run none of the user's code, or only through the gates.
_TRUSTED = re.compile(
    r"(IPython\.(core|terminal)|ipykernel|prompt_toolkit|zmq|tqdm"
    r"|debugpy|pydevd|_pydevd_bundle|_pydev_bundle)(\.|$)"
)
_OURS = ("gpusession", "gpusession-peak", "gpusession-parking")
#: In the command lines of processes that never use the GPU.
_HELPERS = re.compile(
    r"resource_tracker|torch_shm_manager|compile_worker|debugpy|from gpusession\._"
)
_FORK_SERVER = "from multiprocessing.forkserver import main"


def find(shell: Any, *, has_context: bool) -> str | None:
    """Describes the first such thing that it finds."""
    return next(_all(shell, has_context), None)


def _all(shell: Any, has_context: bool) -> Iterator[str]:
    kernel = getattr(shell, "kernel", None)
    if "comm_msg" in getattr(kernel, "control_handlers", ()):  # Spyder's viewer goes this way.
        yield "a request from its editor"
    yield from _threads()
    if getattr(kernel, "eventloop", None) or getattr(shell, "_inputhook", None):
        yield "its GUI's event loop"
    if sys.platform != "win32" and signal.getitimer(signal.ITIMER_REAL)[0]:
        yield "the handler of its alarm"
    subshells = (t for t in threading.enumerate() if type(t).__name__ == "SubshellThread")
    for owner in (kernel, *subshells):
        if loop := getattr(getattr(owner, "io_loop", None), "asyncio_loop", None):
            yield from _on_loop(loop)
    yield from _children(has_context)


def _threads() -> Iterator[str]:
    known = {thread.ident: thread for thread in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        thread = known.get(ident)
        if thread is None:  # It was started without `threading`, as the debugger's are.
            modules = [f.f_globals.get("__name__") for f, _ in traceback.walk_stack(frame)]
            if modules[-1] != "threading" or not any(map(_is_trusted, modules)):
                yield "one of its threads"
            continue
        owners = (getattr(x, "__module__", "") for x in (type(thread), vars(thread).get("_target")))
        # An idle worker of a thread pool does nothing until other code gives it work.
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        if not (
            thread is threading.main_thread()
            or thread.name in _OURS
            or any(map(_is_trusted, owners))
            or place == ("concurrent.futures.thread", "_worker")
        ):
            yield f"its thread {thread.name!r}"


def _on_loop(loop: Any) -> Iterator[str]:
    for task in asyncio.all_tasks(loop):
        frame = getattr(task.get_coro(), "cr_frame", None)
        if frame and not _is_trusted(frame.f_globals.get("__name__")):
            yield f"its asyncio task {frame.f_code.co_name!r}"
    for timer in list(getattr(loop, "_scheduled", ())):
        owner = "asyncio" if timer.cancelled() else _module_of(timer)
        if not _is_trusted(owner) and not owner.startswith("asyncio"):
            yield "a timer on its event loop"
    watched = loop._selector.get_map().values() if hasattr(loop, "_selector") else ()
    for handle in [handle for key in list(watched) for handle in key.data if handle]:
        is_own = getattr(handle._callback, "__name__", "") == "_read_from_self"
        if not is_own and not _is_trusted(_module_of(handle)):
            yield "a server or connection on its event loop"


def _children(has_context: bool) -> Iterator[str]:
    """Yields the children, which could start on the GPU after the room has been given away."""
    me = psutil.Process()
    for child in me.children(recursive=True):
        with suppress(psutil.Error):
            argv = child.cmdline()
            is_fork = has_context and argv == me.cmdline()  # CUDA cannot work in such a one.
            command = " ".join(argv)
            # It outlives its pools and only forks when asked. Its workers have its command line.
            is_fork_server = _FORK_SERVER in command and child.ppid() == me.pid
            if argv and not is_fork and not is_fork_server and not _HELPERS.search(command):
                yield f"its child process {child.pid}"


def _module_of(handle: Any) -> str:
    """Returns the module of what an event loop will call. Tornado wraps that in its own."""
    callback = handle._callback
    if getattr(callback, "__name__", "") == "_run_callback":
        callback = handle._args[0]
    elif getattr(callback, "__name__", "") == "_handle_events":
        callback = callback.__self__.handlers[handle._args[0]][1]
    while isinstance(callback, functools.partial):
        callback = callback.func
    return getattr(callback, "__module__", None) or ""


def _is_trusted(module: str | None) -> bool:
    return bool(_TRUSTED.match(module or ""))
