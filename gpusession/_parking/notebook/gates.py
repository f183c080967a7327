"""Every way in which IPython and Jupyter run the user's code, closed while the session is parked.

A cell waits for the room. Anything else takes the room if it is free, and otherwise gets an answer
for which no object of the user's is looked at.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

from ...errors import GpuSessionError
from .host_only import host_only

_MAGIC = "%%parked"
_PARKED = "This session is parked. Run a cell to bring it back."
_HARMLESS_DEBUGGING = ("debugInfo", "initialize", "dumpCell", "setBreakpoints", "source")
#: Widget messages beyond this many are dropped, the oldest first.
_MOST_POSTPONED = 1000


class Session(Protocol):
    is_parked: bool

    def in_use(self, *, by_its_user: bool) -> AbstractContextManager[None]: ...
    def come_back(self, *, wait: bool) -> bool: ...


def install(shell: Any, session: Session) -> "Gates":
    gates = Gates(shell, session)
    shell.input_transformers_cleanup.append(
        lambda lines: ["\n", *lines[1:]] if lines and lines[0].strip() == _MAGIC else lines
    )
    if hasattr(shell, "kernel"):
        gates.close_kernel(shell.kernel)
    else:
        gates.close_terminal()
    return gates


class Gates:
    def __init__(self, shell: Any, session: Session) -> None:
        self._shell, self._session = shell, session
        self._postponed: list[Callable[[], object]] = []
        self._in_a_cell = threading.local()

    def close_kernel(self, kernel: Any) -> None:
        _wrap(kernel, "do_execute", self._execute)
        _wrap(kernel, "do_complete", functools.partial(self._question, _no_completions))
        _wrap(kernel, "do_inspect", functools.partial(self._question, _nothing_found))
        _wrap(kernel, "do_debug_request", self._debug)
        for kind in ("comm_open", "comm_msg", "comm_close"):
            kernel.shell_handlers[kind] = functools.partial(self._comm, kernel.shell_handlers[kind])

    def close_terminal(self) -> None:
        _wrap(self._shell, "run_cell", self._run_cell)
        _wrap(self._shell.Completer, "completions", self._completions)

    def deliver_postponed(self) -> None:
        if self._postponed:
            self._shell.kernel.io_loop.add_callback(self._deliver)

    @contextmanager
    def _cell(self, code: str) -> Iterator[None]:
        with self._session.in_use(by_its_user=True):
            if code.lstrip().partition("\n")[0].strip() != _MAGIC:
                self._session.come_back(wait=True)
                self._deliver()
            with host_only(code, self._shell.user_ns) if self._session.is_parked else nullcontext():
                yield

    async def _execute(
        self,
        original: Any,
        code: str,
        silent: bool,
        store_history: bool = True,
        user_expressions: dict[str, str] | None = None,
        *more: Any,
        **options: Any,
    ) -> Any:
        """Stands in for ``do_execute``. Up to 6.26, ipykernel passes its arguments by position."""
        execute = functools.partial(
            original, code, silent, store_history, user_expressions, *more, **options
        )
        is_a_cell = not silent and store_history
        try:
            if is_a_cell or code.lstrip().startswith(_MAGIC):
                with self._cell(code):
                    return await _result(execute())
            with self._session.in_use(by_its_user=False):
                is_empty = not code.strip() and not user_expressions
                if is_empty and self._session.is_parked:  # IPython would run the user's hooks.
                    count = self._shell.execution_count - 1
                    return {"status": "ok", "execution_count": count, "user_expressions": {}}
                if is_empty or self._session.come_back(wait=False):
                    return await _result(execute())
            return self._error(GpuSessionError(_PARKED), show=False)
        except (KeyboardInterrupt, GpuSessionError) as error:
            return self._error(error, show=True)

    def _error(self, error: BaseException, *, show: bool) -> dict[str, object]:
        name, kernel = type(error).__name__, self._shell.kernel
        text = str(error) or "This cell has not run, and the session is still parked."
        content = {"ename": name, "evalue": text, "traceback": [f"{name}: {text}"]}
        if show:
            kernel.send_response(kernel.iopub_socket, "error", content)
        return {"status": "error", "execution_count": self._shell.execution_count - 1, **content}

    async def _question(
        self, otherwise: Any, original: Any, *arguments: Any, **options: Any
    ) -> Any:
        with self._session.in_use(by_its_user=False):
            answer = original if self._session.come_back(wait=False) else otherwise
            return await _result(answer(*arguments, **options))

    async def _debug(self, original: Any, message: dict[str, Any]) -> Any:
        """Answers the debugger without waiting for a restore: its thread also takes interrupts."""
        with self._session.in_use(by_its_user=False):
            if not self._session.is_parked or message.get("command") in _HARMLESS_DEBUGGING:
                return await _result(original(message))
        about = {"request_seq": message.get("seq"), "command": message.get("command")}
        return {"type": "response", "success": False, "message": _PARKED, **about}

    def _comm(self, original: Any, *message: object) -> Any:
        with self._session.in_use(by_its_user=True):
            if self._session.come_back(wait=False):
                self._deliver()
                return original(*message)
        self._postponed.append(functools.partial(original, *message))
        del self._postponed[:-_MOST_POSTPONED]
        return None

    def _deliver(self) -> None:
        with self._session.in_use(by_its_user=False):
            while self._postponed and not self._session.is_parked:
                self._postponed.pop(0)()

    def _run_cell(self, original: Any, code: str, *arguments: Any, **options: Any) -> Any:
        if getattr(self._in_a_cell, "is_set", False):  # A magic is running its body.
            return original(code, *arguments, **options)
        self._in_a_cell.is_set = True
        try:
            with self._cell(code):
                return original(code, *arguments, **options)
        except (KeyboardInterrupt, GpuSessionError):
            return self._shell.showtraceback(exception_only=True)
        finally:
            self._in_a_cell.is_set = False

    def _completions(self, original: Any, *arguments: Any) -> list[Any]:
        with self._session.in_use(by_its_user=False):
            return [] if self._session.is_parked else list(original(*arguments))


def _wrap(owner: Any, name: str, gate: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.update_wrapper(functools.partial(gate, original), original))


async def _result(answer: Any) -> Any:
    return await answer if inspect.isawaitable(answer) else answer


def _no_completions(code: str, cursor_pos: int) -> dict[str, object]:
    place = {"cursor_start": cursor_pos, "cursor_end": cursor_pos}
    return {"status": "ok", "matches": [], "metadata": {}, **place}


def _nothing_found(*arguments: object, **options: object) -> dict[str, object]:
    return {"status": "ok", "found": False, "data": {}, "metadata": {}}
