"""Workers that do not start from this process's environment, and so would miss its pin."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

from ._adapters.caps import CAPS, Plan, take_over
from ._host import environment
from ._host.importhook import ImportHook

_FORKSERVER = "multiprocessing.forkserver"


class _Settings:
    """A fork server keeps the environment of its first day. This brings today's to each worker."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, ({name: os.environ.get(name) for name in environment.touched},)


def _adopt(settings: Mapping[str, str | None]) -> _Settings:
    for name, value in settings.items():
        environment.put(name, value)
    take_over()
    CAPS.enforce(Plan.inherited())
    return _Settings()


def _tell_forkserver() -> None:
    # Each Process copies this dictionary, and is pickled with it when it starts.
    sys.modules["multiprocessing"].current_process()._config["gpusession"] = _Settings()


_hook = ImportHook({_FORKSERVER: _tell_forkserver})


def pin_changed(*, live: bool) -> None:
    if _FORKSERVER in sys.modules:
        _tell_forkserver()
    _hook.install() if live else _hook.remove()
    # joblib keeps its workers for minutes, and replaces them only when their arguments change.
    joblib: Any = sys.modules.get("joblib.executor")
    if getattr(joblib, "_executor_args", None):
        joblib._executor_args = {"outdated": True}
