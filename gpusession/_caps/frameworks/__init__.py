"""One file for each framework, named after its package. Every `Adapter` here is found and used."""

from __future__ import annotations

import importlib
import pkgutil

from ..adapter import Adapter

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

ADAPTERS: dict[str, type[Adapter]] = {kind.name: kind for kind in Adapter.__subclasses__()}
