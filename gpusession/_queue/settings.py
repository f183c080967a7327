"""The environment and umask that a job is to run with, and checking its request under them."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from .._claim.pin import unpinned
from .._core.request import Request
from .._gpu.simulation import SIMULATE_VARIABLE
from .._launch.spec import TOO_NEW, parse_spec
from .._session import check_possible
from .._store import queues
from .._store.database import Database

#: Only the variables with these beginnings can change what a machine is able to give.
_OF_THE_MACHINE = ("CUDA_", "GPUSESSION_", "NVIDIA_", "SLURM")


class Settings(NamedTuple):
    #: As pairs, so that settings can be a dictionary's key.
    variables: tuple[tuple[str, str], ...]
    umask: int

    @property
    def environment(self) -> dict[str, str]:
        return dict(self.variables)

    @property
    def is_simulated(self) -> bool:
        return bool(self.environment.get(SIMULATE_VARIABLE))


def own() -> Settings:
    """Leaves behind the lease, pin and caps of any job that this process is in."""
    if sys.platform == "linux":
        from .._os.posix.foreground import undo_locale_coercion

        undo_locale_coercion()
    _replace_environment(unpinned(os.environ))
    os.umask(umask := os.umask(0o077))
    return Settings(tuple(os.environ.items()), umask)


def of_batch(db: Database, batch_id: int) -> Settings:
    environment, umask = queues.environment_and_umask(db, batch_id)
    return Settings(tuple(environment.items()), umask)


class RequestChecker:
    """Raises for a request that is not valid or can never fit. It examines each only once."""

    def __init__(self) -> None:
        self._checked: dict[object, Request] = {}

    def check(self, options: Mapping[str, Any], settings: Settings) -> Request:
        relevant = tuple(pair for pair in settings.variables if pair[0].startswith(_OF_THE_MACHINE))
        key = json.dumps({**options, "label": None}), relevant
        if key not in self._checked:
            request = parse_options(options)
            with applied(settings):
                check_possible(request)
            self._checked[key] = request
        return self._checked[key]


def parse_options(options: Mapping[str, Any]) -> Request:
    """Checks the options alone, whatever command they are for."""
    return parse_spec(["true"], options, None).request


def merge_options(old: Mapping[str, Any] | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """An option that is given as None, as by `--mem all`, goes back to its default."""
    merged = {**(old or {}), **given}
    return {name: value for name, value in merged.items() if value is not None and name != TOO_NEW}


@contextmanager
def applied(settings: Settings) -> Iterator[None]:
    """Gives this process the environment of the settings for a while."""
    before = dict(os.environ)
    _replace_environment(settings.environment)
    try:
        yield
    finally:
        _replace_environment(before)


def _replace_environment(environment: Mapping[str, str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)
