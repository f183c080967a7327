"""The filters of `warnings`. A category goes by its name, so that its library is not imported."""

import sys
import warnings
from typing import Any, NamedTuple


class Filter(NamedTuple):
    action: str
    message: Any
    category: tuple[str, str]
    module: Any
    line: int


class _NamedCategory(type):
    """Matches a category that has not been imported yet, or that the script defines."""

    def __subclasscheck__(cls, category: type) -> bool:
        return _name_of(cls) in map(_name_of, category.__mro__)


def _name_of(category: type) -> tuple[str, str]:
    return category.__module__, category.__name__


def of_caller() -> list[Filter]:
    return [
        Filter(action, message, _name_of(category), module, line)
        for action, message, categories, module, line in list(warnings.filters)
        for category in (categories if isinstance(categories, tuple) else [categories])
    ]


def adopt(filters: list[Filter]) -> None:
    """They go before the filters of this process, of which its imports may have added some."""
    carried = [(*each[:2], _category(*each.category), *each[3:]) for each in filters]
    own = [each for each in warnings.filters if each not in carried]
    warnings.resetwarnings()
    warnings.filters.extend([*carried, *own])  # type: ignore[attr-defined]


def _category(module: str, name: str) -> type:
    found = getattr(sys.modules.get(module), name, None)
    if isinstance(found, type):
        return found
    return _NamedCategory(name, (Warning,), {"__module__": module})
