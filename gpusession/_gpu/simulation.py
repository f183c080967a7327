"""The GPUs that ``GPUSESSION_SIMULATE`` describes. They have room, but run nothing."""

import re

from .._core.model import Card, Reading
from .._core.sizes import LEAST_BUDGET, MiB, parse_bytes
from ..errors import InvalidRequestError
from .gpus import Gpus

SIMULATE_VARIABLE = "GPUSESSION_SIMULATE"
_MOST = 64


class Simulation(Gpus):
    simulated = True

    def __init__(self, description: str) -> None:
        match = re.fullmatch(r"\s*([0-9]{1,3})\s*[xX*\u00d7](.+)", description)
        self._count = int(match[1]) if match else 0
        self._memory = (parse_bytes(match[2]) or 0) // MiB * MiB if match else 0
        if not 0 < self._count <= _MOST or not LEAST_BUDGET <= self._memory < 2**50:
            raise InvalidRequestError(
                f"{SIMULATE_VARIABLE}={description!r} does not describe simulated GPUs.",
                fix=f"Give 1 to {_MOST} GPUs of 1GiB or more, as in '4x24GiB'; or unset it.",
            )
        #: The same for every spelling of one machine.
        self.name = f"simulated-{self._count}x{self._memory // MiB}MiB"

    def cards(self) -> list[Card]:
        return [Card(i, f"GPU-simulated-{i:02d}", "simulated GPU") for i in range(self._count)]

    def read(self, card: Card) -> Reading | None:
        return Reading(card, self._memory, reserved=0, used=0)
