"""Whether a command that we have run could be given the same input once more."""

import os
import stat
from contextlib import suppress


class Inputs:
    """Only a console and NUL are known to be as they were."""

    def rewind(self) -> bool:
        with suppress(OSError):
            return stat.S_ISCHR(os.fstat(0).st_mode)
        return True
