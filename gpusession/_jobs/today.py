"""Loads today's modules into a process that runs release 46dd17f."""

import importlib
import os
import sys
from types import ModuleType
from typing import Any

_ALIAS = "_gpusession_today"


def load(name: str) -> Any:
    if _ALIAS not in sys.modules:
        package = sys.modules[_ALIAS] = ModuleType(_ALIAS)
        package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
    return importlib.import_module(f"{_ALIAS}.{name}")


def start_runner(state: str, ledger: str, allocation: str) -> None:
    store = load("_store.database").Store(load("_store.folder").StateFolder(state))
    queue = load("_store.queues").Queue(ledger, allocation)
    load("_queue.runner_lock").ensure_runner(store, queue)


def hand_the_queue_over() -> None:
    """Ends a supervisor whose job has not started. Today's runner will start that job."""
    if "gpusession._jobs.supervisor" not in sys.modules:
        raise ImportError(
            "gpusession was upgraded while this program ran. Start the program again."
        )
    start_runner(*sys.argv[2:5])  # A supervisor is a fork of its runner, and has its arguments.
    os._exit(0)
