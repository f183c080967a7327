"""Learns the exit code of a script whose session lasts until the script ends.

Python tells its exit handlers of an uncaught exception, but not of `sys.exit`. So that function is
wrapped for as long as such a session is live. A session that is a ``with`` block needs none of it.
"""

import opcode
import sys
import time
from types import FrameType
from typing import NoReturn

from .._boot._gpusession_reports import StderrTail

#: Seconds. A call of `sys.exit` that lies further before the end has been caught.
_JUST_NOW = 5

#: While `sys.exit` is replaced, a pickle of the original function refers to it by this name.
exit = sys.exit


class ExitWatch:
    def __init__(self, caller: FrameType, *, reads_stderr: bool) -> None:
        """With *reads_stderr*, it also keeps the end of what Python writes there."""
        self._outermost = caller
        while self._outermost.f_back:
            self._outermost = self._outermost.f_back
        self._code: object = None
        self._called_at: float | None = None
        self._replaced = sys.exit
        self.stderr = StderrTail() if reads_stderr else None
        exit.__module__ = __name__
        sys.exit = self

    def __call__(self, code: object = None, /) -> NoReturn:
        self._code, self._called_at = code, time.monotonic()
        self._replaced(code)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[object, ...]:
        """The program may have taken this object with ``from sys import exit``."""
        import pkgutil

        return pkgutil.resolve_name, ("sys:exit",)

    def stop(self) -> None:
        """Puts back what was replaced, unless the program has since replaced it in turn."""
        if sys.exit is self:
            sys.exit = self._replaced
            exit.__module__ = "sys"
        if self.stderr:
            self.stderr.stop()

    def has_run_to_its_end(self) -> bool:
        """Returns whether the script's last step was to return, and not to raise."""
        code, last_step = self._outermost.f_code.co_code, self._outermost.f_lasti
        return opcode.opname[code[last_step]].startswith("RETURN")

    def last_exit(self) -> SystemExit | None:
        """Returns what `sys.exit` has just raised, if it has."""
        if self._called_at is None or time.monotonic() - self._called_at > _JUST_NOW:
            return None
        return SystemExit(self._code)
