"""Whether a command that we have run could be given the same input once more."""

import os
import stat
from contextlib import suppress


class Inputs:
    """The standard input that a command will inherit from us."""

    def rewind(self) -> bool:
        """Return whether the input is as it was, which is known only of a console and NUL."""
        with suppress(OSError):
            return stat.S_ISCHR(os.fstat(0).st_mode)
        return True
