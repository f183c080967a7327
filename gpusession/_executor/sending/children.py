"""What a task sends to its own children that `multiprocessing` spawns, as for a ``DataLoader``.

Such a child usually gets the script's classes and functions by running the script again. That must
not happen here, so they are sent to it whole. A forked child has them already.
"""

import os
import pickle
from multiprocessing import context, reduction
from typing import Any

from . import script
from .modules import reduce_if_loaded_by_path
from .picklers import TaskPickler

#: The PID of this process, once it has spawned a child. Any later message may be for that child.
_spawner: int | None = None


def send_definitions_to_children() -> None:
    script.install_empty_module()
    pickler: Any = reduction.ForkingPickler
    pickler.reducer_override = _reduce


def _reduce(pickler: pickle.Pickler, thing: Any) -> Any:
    global _spawner
    if context.get_spawning_popen() is not None:
        _spawner = os.getpid()
    if _spawner != os.getpid():
        return NotImplemented
    if script.is_definition(thing):
        name = thing.__qualname__
        return _definition, (name, TaskPickler.dumps(thing, name))
    if reduce_if_loaded_by_path(thing):
        return pickle.loads, (TaskPickler.dumps(thing, thing.__name__),)
    return NotImplemented


def _definition(name: str, pickled: bytes) -> Any:
    send_definitions_to_children()
    known = script.find(name)
    return pickle.loads(pickled) if known is None else known
