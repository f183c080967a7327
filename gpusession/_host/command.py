"""The command of ``gpusession run``, tied to its lease in this platform's way."""

import sys

if sys.platform == "win32":
    from .windows.command import Command
else:
    from .posix.command import Command

__all__ = ["Command"]
