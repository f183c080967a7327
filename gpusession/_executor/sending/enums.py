"""Enums that are sent whole. cloudpickle sends only the name and the value of each member."""

from collections.abc import Callable
from typing import Any

from . import Reduction


def with_whole_members(kind: Any, reduction: Reduction) -> Reduction:
    """Extends the *reduction* of an enum with its aliases and its members' attributes."""
    create, arguments, (class_attributes, slots), _, _, set_state = reduction
    members = kind.__members__
    bases, name, qualified_name, _, *others = arguments
    values = {key: member.value for key, member in members.items()}
    arguments = bases, name, qualified_name, values, *others
    rest = {key: value for key, value in class_attributes.items() if key not in members}
    attributes = {key: vars(member) for key, member in members.items()}
    return create, arguments, (set_state, (rest, slots), attributes), None, None, _set_state


def _set_state(kind: Any, packed: tuple[Callable[..., None], Any, dict[str, Any]]) -> None:
    set_state, state, attributes = packed
    set_state(kind, state)
    for name, member in kind.__members__.items():
        vars(member).update(attributes[name])
