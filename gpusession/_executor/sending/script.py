"""The script's own module, ``__main__``, in a process that does not run the script.

There it starts empty, and gains each class, function and variable that arrives. So they share one
set of globals, and `pickle` finds them by name, as in the script. A *definition* is a class or a
function that the script has under its own name.
"""

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from . import Reduction

#: The definitions that have been sent from here, by their ids.
_sent: dict[int, object] = {}
#: By its id here, each definition that has arrived, and the id that it has where it came from.
_received: dict[int, tuple[object, int]] = {}


@functools.cache
def install_empty_module() -> None:
    module = ModuleType("__main__")
    module.__spec__ = _spec_of_main(None)
    vars(module)["__getattr__"] = _explain_missing
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module


def _spec_of_main(package: str | None) -> ModuleSpec:
    """`multiprocessing` runs a main module again in its children, unless it has such a name."""
    return ModuleSpec(f"{package}.__main__" if package else "__main__", None)


def _explain_missing(name: str) -> NoReturn:
    raise AttributeError(
        f"The script's {name!r} was not sent to this process, since no code that was sent names it."
        " Mention it in the task's function, or move it to a module."
    )


def find(qualified_name: str) -> Any:
    """Returns None if the script has nothing of this name."""
    found: Any = sys.modules["__main__"]
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found


def is_definition(thing: Any) -> bool:
    if not callable(thing) or getattr(thing, "__module__", None) != "__main__":
        return False
    name = getattr(thing, "__qualname__", None)
    return isinstance(name, str) and find(name) is thing


def with_place_in_script(thing: Any, reduction: Reduction) -> Reduction:
    """Extends the *reduction* of a class or a function, so that it arrives in ``__main__``."""
    create, arguments, state, _, _, set_state = reduction
    if isinstance(thing, FunctionType) and thing.__globals__ is vars(sys.modules["__main__"]):
        code, _, *others = arguments
        arguments = (code, _Globals(), *others)
        state, set_state = (set_state, state), _set_function_state
    if is_definition(thing):
        _sent[id(thing)] = thing
        state, set_state = (set_state, state, thing.__qualname__, id(thing)), _define
    return create, arguments, state, None, None, set_state


def reduce_to_original(thing: object) -> Reduction | None:
    """For the way back. A copy of a class would overwrite the methods of the script's own."""
    if id(thing) in _received:
        return _original, (_received[id(thing)][1],)
    return None


def _original(number: int) -> object:
    return _sent[number]


class _Globals:
    def __reduce__(self) -> Reduction:
        names = vars(sys.modules["__main__"])
        return _globals_here, (names.get("__file__"), names.get("__package__"))


def _globals_here(file: str | None, package: str | None) -> dict[str, Any]:
    install_empty_module()
    names = vars(sys.modules["__main__"])
    names.update(__package__=package, __spec__=_spec_of_main(package))
    if file:
        names["__file__"] = file
    return names


def _set_function_state(function: FunctionType, packed: tuple[Callable[..., None], Any]) -> None:
    """A global that is here already stays, since an initializer or the task may have set it."""
    set_state, (attributes, slots) = packed
    for name in slots["__globals__"].keys() & function.__globals__.keys():
        if name != "__doc__":
            del slots["__globals__"][name]
    set_state(function, (attributes, slots))


def _define(thing: Any, packed: tuple[Callable[..., None], Any, str, int]) -> None:
    set_state, state, qualified_name, number = packed
    if id(thing) in _received:
        return
    install_empty_module()
    set_state(thing, state)
    thing.__qualname__ = qualified_name
    _received[id(thing)] = thing, number
    if qualified_name.isidentifier():
        vars(sys.modules["__main__"]).setdefault(qualified_name, thing)
