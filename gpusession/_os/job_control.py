"""Ctrl-Z, put off for the moment in which a stop would hold up everyone else."""

import os
import signal
import sys
import threading


class DeferredStop:
    """Holds back Ctrl-Z from `begin` to `end`.

    Only the main thread can handle a signal, so in any other this does nothing.
    """

    def __init__(self) -> None:
        self._asked = False

    def begin(self) -> None:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if sys.platform != "win32" and in_main_thread:
            if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
                signal.signal(signal.SIGTSTP, self._note)

    def end(self) -> None:
        """Stop now, if Ctrl-Z has come meanwhile."""
        if sys.platform != "win32" and signal.getsignal(signal.SIGTSTP) == self._note:
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            if self._asked:
                self._asked = False
                os.kill(os.getpid(), signal.SIGTSTP)

    def _note(self, number: int, frame: object) -> None:
        self._asked = True
