"""Puts an error that speaks of Python's arguments into the terms of the command line."""

import re

from ..errors import GpuSessionError

_ARGUMENTS = "mem|count|devices|model|timeout|max_time|label|priority|mps"
_PHRASES = {
    "Give a share such as 0.3 or '30%', a size such as '8GiB', or None for a whole GPU.": (
        "Give a size such as 8G, a share such as 30%, auto, 8G+ for auto from that size up, or all."
    ),
    "pass fallback='cpu' or set": "set",
    "[0, 1], '0,1' or 'GPU-1a2b'.": "0,1 or GPU-1a2b.",
    " None means any.": " Leave it out for any.",
    " as text, such as 'A100', or a list of several.": ", such as A100, or several, as H100,A100.",
    "For bytes give an int:": "For bytes give a whole number:",
    "mps=True": "--mps",
    "leave mps out": "leave --mps out",
}


def for_command_line(error: GpuSessionError) -> str:
    text = str(error)
    for python, command_line in _PHRASES.items():
        text = text.replace(python, command_line)
    # What the user has typed comes later in a message, so only its beginning is rewritten.
    text = re.sub(
        rf"^(?:--)?({_ARGUMENTS}|max-running|since|until)=", lambda m: f"{_flag(m[1])} ", text
    )
    return with_flags(text)


def with_flags(text: str) -> str:
    """Replaces each argument that stands in backquotes with its option."""
    return re.sub(rf"`({_ARGUMENTS})`", lambda match: _flag(match[1]), text)


def _flag(argument: str) -> str:
    return f"--{argument.replace('_', '-')}"
