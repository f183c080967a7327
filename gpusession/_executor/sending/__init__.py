"""How objects travel between a script, its tasks and their children.

The aim is that a task can use what it could in a fork of the script, although the top of the script
is never run again. cloudpickle does most of that, and these modules do the rest.
"""

from typing import Any

#: What ``__reduce__`` returns: a function, its arguments, and optionally state and its setter.
Reduction = tuple[Any, ...]
