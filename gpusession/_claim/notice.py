"""The message of a process that is waiting."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .._caps import console
from .._caps.import_hook import real_module
from .._os.native import system


class Notice:
    """The waiting message. A log gets a line for each change, and a screen shows the latest."""

    def __init__(self, *, silent: bool = False) -> None:
        self._silent = silent
        self._said: tuple[str, str] | None = None
        self._display: Any = None
        self._live_line = False

    def show(self, headline: str, details: Sequence[str], brief: str) -> None:
        """Show the message if it is new. *details* change all the time, so they do not count."""
        first, news = self._said is None, self._said != (headline, brief)
        if self._silent or not news:
            return
        self._said = headline, brief
        text, line = "\n  ".join([headline, *details]), f"{headline}; {brief}".rstrip("; ")
        width = _terminal_width()
        if self.in_notebook():
            self._show_in_notebook(text)
        elif first or not width:
            console.say(text if first else line)
        else:
            # One line only: moving the cursor up would erase what other processes have printed.
            console.write("\r" + f"gpusession: {line}"[: width - 1] + "\x1b[K")
            self._live_line = True

    def close(self, outcome: str) -> None:
        """Replace the message by how the wait has ended, if one was shown."""
        if self._display is not None:
            self._show_in_notebook(outcome)
        elif self._said:
            if self._live_line:
                console.write("\r\x1b[K")
            console.say(outcome)

    @staticmethod
    def in_notebook() -> bool:
        return "IPython.display" in sys.modules and hasattr(ipython(), "kernel")

    def _show_in_notebook(self, text: str) -> None:
        bundle = {"text/plain": f"gpusession: {text}"}
        if self._display is None:
            display = sys.modules["IPython.display"].display
            self._display = display(bundle, raw=True, display_id=True)
        else:
            self._display.update(bundle, raw=True)


def ipython() -> Any:
    """Return the shell of IPython or Jupyter, if this process is one."""
    module = real_module("IPython")
    return getattr(module, "get_ipython", lambda: None)()


def _terminal_width() -> int | None:
    with suppress(AttributeError, OSError, ValueError):
        dumb = os.environ.get("TERM") == "dumb" or not system.TERMINALS_KNOW_ESCAPES
        if sys.stderr.isatty() and not dumb:
            return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    return None
