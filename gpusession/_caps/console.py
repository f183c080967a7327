"""Writes gpusession's messages to stderr. Stdout belongs to the program."""

from __future__ import annotations

import os
import sys
import warnings
from contextlib import suppress

from ..errors import GpuSessionWarning

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def write(text: str) -> None:
    # A closed or missing stderr must not cost anyone a GPU.
    with suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(text)
        sys.stderr.flush()


def say(text: str) -> None:
    write(f"gpusession: {text}\n")


def warn(text: str) -> None:
    """Give a warning that points to the user's line, not to one of ours."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"gpusession: {text}", GpuSessionWarning, stacklevel=level)
