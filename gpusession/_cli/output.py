"""Standard output that may be closed, full, or a pipe whose reader has gone."""

import os
import sys


def fail_writes_if_closed() -> None:
    """Python drops what is printed to a closed stdout. With this, printing raises `OSError`."""
    if sys.stdout is None:
        sys.stdout = open(os.open(os.devnull, os.O_RDONLY), "w")  # noqa: SIM115


def discard_output() -> None:
    """Keeps Python from trying again at its exit to write what has failed."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def replace_unencodable() -> None:
    """A command or a path need not be valid in the terminal's encoding."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
