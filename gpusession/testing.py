"""Simulated GPUs, for testing programs that use gpusession."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from ._gpu import simulation
from ._ledger import location
from ._session import current
from ._store.folder import STATE_VARIABLE
from .errors import InvalidRequestError

__all__ = ["simulate"]


@contextmanager
def simulate(gpus: str = "4x24GiB") -> Iterator[None]:
    """Give this process, and those that it starts, a simulated machine with an empty ledger.

    It is a context manager or a decorator. A session that is still live at the end is released.
    """
    simulation.Simulation(gpus)  # A bad description should fail here, not at the first claim.
    if current() is not None:
        raise InvalidRequestError(
            "simulate() cannot begin while a session is live.", fix="Release that session first."
        )
    with tempfile.TemporaryDirectory(prefix="gpusession-") as folder:
        settings = {simulation.SIMULATE_VARIABLE: gpus, location.FOLDER_VARIABLE: folder}
        settings[STATE_VARIABLE] = os.path.join(folder, "state")
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield
        finally:
            session = current()
            if session is not None:
                session.release()
            for name in settings:
                os.environ.pop(name, None)
            os.environ.update(before)
