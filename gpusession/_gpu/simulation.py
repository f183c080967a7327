"""The GPUs that ``GPUSESSION_SIMULATE`` describes. They have room, but run nothing."""

import re
import zlib

from .._core.model import Card, Reading
from .._core.sizes import LEAST_BUDGET, MiB, parse_bytes
from ..errors import InvalidRequestError
from .gpus import Gpus

SIMULATE_VARIABLE = "GPUSESSION_SIMULATE"
_MOST = 64
_GROUP = r"\s*([0-9]{1,3})\s*[xX*\u00d7]([^:]+)(?::\s*(\w[\w .-]{0,40}))?"


class Simulation(Gpus):
    simulated = True

    def __init__(self, description: str) -> None:
        #: The memory and the model of each GPU.
        self._gpus = [gpu for group in description.split(",") for gpu in _group(group, description)]
        if len(self._gpus) > _MOST:
            raise _refusal(description)
        memory = self._gpus[0][0]
        #: The same for every spelling of one machine.
        self.name = f"simulated-{len(self._gpus)}x{memory // MiB}MiB"
        if set(self._gpus) != {(memory, "GPU")}:
            self.name += f"-{zlib.crc32(repr(self._gpus).lower().encode()):08x}"

    def cards(self) -> list[Card]:
        return [
            Card(i, f"GPU-simulated-{i:02d}", f"simulated {model}", memory=memory)
            for i, (memory, model) in enumerate(self._gpus)
        ]

    def read(self, card: Card) -> Reading | None:
        return Reading(card, self._gpus[card.index][0], reserved=0, used=0)


def _group(text: str, description: str) -> list[tuple[int, str]]:
    match = re.fullmatch(_GROUP, text.strip())
    memory = (parse_bytes(match[2]) or 0) // MiB * MiB if match else 0
    if not match or not int(match[1]) or not LEAST_BUDGET <= memory < 2**50:
        raise _refusal(description)
    return [(memory, match[3] or "GPU")] * int(match[1])


def _refusal(description: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{SIMULATE_VARIABLE}={description!r} does not describe simulated GPUs.",
        fix=f"Give 1 to {_MOST} GPUs of 1GiB or more, as in '4x24GiB' or '2x80GiB:A100,1x24GiB:L4';"
        " or unset it.",
    )
