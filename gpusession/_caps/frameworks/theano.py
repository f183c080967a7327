"""Pins Theano through ``THEANO_FLAGS``, since it starts CUDA as it is imported.

The variable is set for that import alone, since Aesara reads it too and rejects a GPU device.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

from ..._boot._gpusession_theano import UNCAPPED, flags
from .. import driver
from ..adapter import Adapter, Cap

_FLAGS = "THEANO_FLAGS"


class Theano(Adapter):
    name = "theano"
    title = "Theano"
    trigger = "theano"
    can_preload = False

    def before_import(self, cap: Cap, package: Sequence[str]) -> None:
        users_flags = self.environment.original(_FLAGS) or ""
        pinned = flags(users_flags, package, cap.fraction, min(cap.totals))
        self.environment.change({_FLAGS: pinned})

    def attach(self) -> None:
        self.environment.restore(_FLAGS)

    def apply(self, cap: Cap) -> None:
        if self.module.config.device == "cpu":
            self.warn("Theano is set to the CPU. Import it after acquire(), without device=cpu.")
        elif not cap.sole and not cap.hard:
            self.warn(UNCAPPED)

    def started(self) -> bool:
        return self.module.config.device != "cpu" and driver.started()

    def held(self, ordinal: int) -> int:
        return 0

    def start(self, ordinal: int) -> None:
        importlib.import_module("theano")

    def device(self, ordinal: int | None) -> Any:
        return importlib.import_module("theano").config.device
