"""Lets a search record the end of its trials before a signal ends its process."""

import os
import signal
import threading
from types import FrameType

_ENDING_SIGNALS = ("SIGTERM", "SIGHUP")


class DeferredTermination:
    """Notes a signal that would have ended this process, and delivers it when the block is left.

    A signal that the program handles or ignores is left to the program. So is every signal if the
    block is not in the main thread, where alone Python lets a handler be set.
    """

    def __init__(self) -> None:
        #: The first signal that has come.
        self.received: signal.Signals | None = None
        self._pid = os.getpid()
        self._deferred: list[signal.Signals] = []

    def __enter__(self) -> "DeferredTermination":
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.Signals[name] for name in _ENDING_SIGNALS]
            self._deferred = [n for n in numbers if signal.getsignal(n) is signal.SIG_DFL]
        for number in self._deferred:
            signal.signal(number, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        self._deliver()

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or signal.Signals(number)
        if os.getpid() != self._pid:  # A forked child has the handler, but never leaves the block.
            self._deliver()

    def _deliver(self) -> None:
        for number in self._deferred:
            signal.signal(number, signal.SIG_DFL)
        if self.received:
            signal.raise_signal(self.received)
