"""This platform's own system calls, under the same names everywhere."""

import sys

if sys.platform == "win32":
    from .windows import locks, system
    from .windows.folder import Folder, is_at
else:
    from .posix import locks, system
    from .posix.folder import Folder, is_at

__all__ = ["Folder", "is_at", "locks", "system"]
