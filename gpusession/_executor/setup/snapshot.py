"""All that is carried over, as it was at one `submit`."""

import logging
import multiprocessing
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import libraries, loggers, warning_filters


@dataclass
class Setup:
    """It is plain data, so that unpickling it imports nothing of the script's."""

    libraries: libraries.Preferences
    logging: loggers.Logging
    warning_filters: list[warning_filters.Filter]
    recursion_limit: int
    #: None if it is the default, so that a task can still choose one.
    start_method: str | None
    #: The proxies of a `multiprocessing.Manager` connect with it.
    authkey: bytes

    def apply_before_imports(self) -> None:
        """Applies what unpickling the task may depend on."""
        sys.setrecursionlimit(self.recursion_limit)
        multiprocessing.current_process().authkey = self.authkey
        libraries.adopt(self.libraries)

    def apply_after_imports(self, log_fd: int | None) -> None:
        """A script's settings win over those that its imports have made."""
        libraries.adopt_for_imported(self.libraries)
        loggers.adopt(self.logging, log_fd)
        warning_filters.adopt(self.warning_filters)
        if self.start_method:
            multiprocessing.set_start_method(self.start_method, force=True)


def take() -> tuple[Setup, list[logging.Handler]]:
    """Also returns the handlers that stay in this process, and that are to get a task's records."""
    method = multiprocessing.get_start_method(allow_none=True)
    staying: list[logging.Handler] = []
    setup = Setup(
        libraries.of_caller(),
        loggers.of_caller(staying),
        warning_filters.of_caller(),
        sys.getrecursionlimit(),
        None if method == multiprocessing.get_all_start_methods()[0] else method,
        bytes(multiprocessing.current_process().authkey),
    )
    return setup, staying


@dataclass
class Initialized:
    """A task's function behind its initializer. Pickled as one, they share their globals."""

    initializer: Callable[..., object]
    initargs: tuple[Any, ...]
    function: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.initializer(*self.initargs)
        return self.function(*args, **kwargs)
