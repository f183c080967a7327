"""A folder in which the JAX tasks of one sweep share their compilations.

Only its owner can enter it, since JAX runs what it finds there.
"""

import os
import shutil
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._os.descriptors import Descriptor

_PREFIX = "gpusession-jax-"
_FOLDER = "jax_compilation_cache_dir"
_LEAST_TIME = "jax_persistent_cache_min_compile_time_secs"


class CompilationCache:
    """The launcher's side. It keeps the folder locked, which shows that it is in use."""

    def __init__(self) -> None:
        _remove_abandoned()
        self.path = tempfile.mkdtemp(prefix=_PREFIX)
        self._lock = Descriptor(os.open, self.path, os.O_RDONLY)
        self._lock.try_lock()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._lock.close()


def _remove_abandoned() -> None:
    """A launcher that was killed has left its folder. A new folder may not be locked yet."""
    for folder in filter(os.path.isdir, Path(tempfile.gettempdir()).glob(f"{_PREFIX}*")):
        with suppress(OSError), Descriptor(os.open, folder, os.O_RDONLY) as lock:
            if folder.stat().st_mtime < time.time() - 60 and not lock.is_held():
                shutil.rmtree(folder)


def use(path: str) -> None:
    """In a worker that has JAX. A cache that the user sets, before or after this, wins."""
    config = sys.modules["jax"].config
    if config.values[_FOLDER] is not None or _FOLDER.upper() in os.environ:
        return
    update, usual_least_time = config.update, config.values[_LEAST_TIME]
    update(_FOLDER, path)
    update(_LEAST_TIME, 0)
    # One task may read an entry that another is still writing. It then compiles for itself.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache entry")

    def update_and_give_way(name: str, value: Any) -> None:
        nonlocal usual_least_time
        if name == _LEAST_TIME:
            usual_least_time = value
        elif name == _FOLDER:
            config.update = update
            update(_LEAST_TIME, usual_least_time)
            sys.modules["jax._src.compilation_cache"].reset_cache()
        update(name, value)

    config.update = update_and_give_way
