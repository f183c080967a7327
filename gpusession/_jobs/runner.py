"""Starts today's runner in the place of the one of release 46dd17f."""

import os

from . import today


def main(state: str, ledger: str, allocation: str, lock_fd: str) -> None:
    """It keeps the old runner's lock until today's runner is there."""
    os.set_inheritable(int(lock_fd), False)
    today.start_runner(state, ledger, allocation)
