"""File operations in a folder that every user can write to. None of them follows a link."""

import sys

from .files import fresh_id, out_of_resources

if sys.platform == "win32":
    from .windows.folder import Folder, is_at
else:
    from .posix.folder import Folder, is_at

__all__ = ["Folder", "fresh_id", "is_at", "out_of_resources"]
