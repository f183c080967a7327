"""This platform's own system calls, under the same names everywhere."""

import sys

if sys.platform == "win32":
    from .windows import descriptors, system
else:
    from .posix import descriptors, system

__all__ = ["descriptors", "system"]
