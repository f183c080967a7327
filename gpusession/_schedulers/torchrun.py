"""Reads the rank that torchrun, or a launcher like it, has given this process."""

import os

from ..errors import InvalidRequestError
from .base import Rank, Scheduler

#: The rank of the process whose lease we inherit. Its children only share its LOCAL_RANK.
_OWNER = "GPUSESSION_RANK"


class Torchrun(Scheduler):
    def is_present(self) -> bool:
        return "LOCAL_RANK" in os.environ

    def rank(self) -> Rank | None:
        """Return this process's rank, unless it only inherits that of a parent with a session."""
        written = os.environ["LOCAL_RANK"]
        if written in ("", "-1") or _identity() == os.environ.get(_OWNER):
            return None
        peers = os.environ.get("LOCAL_WORLD_SIZE") or "1"
        if not (written.isdecimal() and peers.isdecimal()):
            raise InvalidRequestError(
                f"LOCAL_RANK={written!r} and LOCAL_WORLD_SIZE={peers!r} do not describe a rank.",
                fix="Both must be whole numbers. Unset them outside a distributed job.",
            )
        return Rank(int(written), int(peers))

    def settings(self) -> dict[str, str | None]:
        return {_OWNER: _identity() if self.is_present() else None}


def _identity() -> str:
    """Return a string that tells this rank from any other.

    The number is not enough: LOCAL_RANK=0 may have been set before the launcher set it again.
    """
    names = "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID", "MASTER_PORT"
    return "/".join(os.environ.get(name, "") for name in names)
