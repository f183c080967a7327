"""This platform's own system calls, under the same names everywhere."""

import sys

if sys.platform == "win32":
    from .folders.windows import Folder, is_at
    from .windows import locks, system
else:
    from .folders.posix import Folder, is_at
    from .posix import locks, system

__all__ = ["Folder", "is_at", "locks", "system"]
