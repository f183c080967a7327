"""Code of the user's that could run between cells. A notebook that has any is not parked."""

import asyncio
import functools
import sys
import threading
from typing import Any

_TRUSTED = {
    *("IPython", "ipykernel", "prompt_toolkit", "zmq", "spyder_kernels", "tqdm"),
    *("debugpy", "pydevd", "_pydevd_bundle", "_pydev_bundle"),
}
_OURS = ("gpusession", "gpusession-peak", "gpusession-parking")


def find(shell: Any) -> str | None:
    """The first such thing, in words."""
    for thread in threading.enumerate():
        if thread is not threading.main_thread() and not _is_harmless(thread):
            return f"its thread {thread.name!r}"
    kernel = getattr(shell, "kernel", None)
    if getattr(kernel, "eventloop", None) or getattr(shell, "_inputhook", None):
        return "its GUI's event loop"
    loop = getattr(getattr(kernel, "io_loop", None), "asyncio_loop", None)
    for task in asyncio.all_tasks(loop) if loop else ():
        frame = getattr(task.get_coro(), "cr_frame", None)
        if frame and _package(frame.f_globals.get("__name__")) not in _TRUSTED:
            return f"its asyncio task {frame.f_code.co_name!r}"
    for timer in list(getattr(loop, "_scheduled", ())):
        if not timer.cancelled() and _owner_of(timer) not in {*_TRUSTED, "asyncio"}:
            return "a timer on its event loop"
    return None


def _is_harmless(thread: threading.Thread) -> bool:
    owners = (
        _package(getattr(x, "__module__", "")) for x in (type(thread), vars(thread).get("_target"))
    )
    if thread.name in _OURS or _TRUSTED.intersection(owners):
        return True
    # An idle worker of a thread pool does nothing until other code gives it work.
    frame = sys._current_frames().get(thread.ident or 0)
    place = frame and (frame.f_globals.get("__name__"), frame.f_code.co_name)
    return place == ("concurrent.futures.thread", "_worker")


def _owner_of(timer: Any) -> str:
    callback = timer._callback
    if getattr(callback, "__name__", "") == "_run_callback":  # Tornado's wrapper.
        callback = timer._args[0]
    while isinstance(callback, functools.partial):
        callback = callback.func
    return _package(getattr(callback, "__module__", ""))


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]
