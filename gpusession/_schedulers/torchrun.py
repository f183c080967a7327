"""The ranks of a distributed job, as torchrun and launchers like it start them."""

from __future__ import annotations

import os
from typing import NamedTuple

from ..errors import InvalidRequestError

#: The rank of the process whose lease we inherit. Its children only share its LOCAL_RANK.
OWNER = "GPUSESSION_RANK"


class Rank(NamedTuple):
    local: int
    #: How many ranks there are on this machine.
    peers: int

    def place(self, gpus: int) -> int:
        return self.local % gpus

    def sharers(self, gpus: int) -> int:
        """How many ranks have this one's GPU."""
        return max(1, len(range(self.place(gpus), self.peers, gpus)))


def new_rank() -> Rank | None:
    """This process's rank, if a launcher has made it one since the last session above it."""
    written = os.environ.get("LOCAL_RANK", "")
    if written in ("", "-1") or _identity() == os.environ.get(OWNER):
        return None
    peers = os.environ.get("LOCAL_WORLD_SIZE") or "1"
    if not (written.isdecimal() and peers.isdecimal()):
        raise InvalidRequestError(
            f"LOCAL_RANK={written!r} and LOCAL_WORLD_SIZE={peers!r} do not describe a rank.",
            fix="Both must be whole numbers. Unset them outside a distributed job.",
        )
    return Rank(int(written), int(peers))


def mark() -> dict[str, str | None]:
    return {OWNER: _identity() if "LOCAL_RANK" in os.environ else None}


def _identity() -> str:
    """More than the number: LOCAL_RANK=0 may have been set before the launcher set it again."""
    names = "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID", "MASTER_PORT"
    return "/".join(os.environ.get(name, "") for name in names)
