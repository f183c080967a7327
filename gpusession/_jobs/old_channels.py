"""The two ways in which release 46dd17f speaks to a helper, on the helper's stdin and stdout."""

import json
import os
import pickle
import sys
from contextlib import suppress
from typing import Any

from .._os.channel import Channel, Closed


class JsonLines(Channel):
    def __init__(self) -> None:
        super().__init__(0)

    def send(self, message: object, fds: object = ()) -> None:
        with suppress(OSError):
            os.write(1, json.dumps(message).encode() + b"\n")

    def receive(self) -> Any:
        with suppress(OSError, ValueError):
            return json.loads(sys.stdin.readline())
        return Closed()


class BarePickles(Channel):
    def __init__(self) -> None:
        super().__init__(0)

    def send(self, message: object, fds: object = ()) -> None:
        with suppress(OSError), open(1, "wb", closefd=False) as stream:
            pickle.dump(message, stream)

    def receive(self) -> Any:
        with suppress(OSError, EOFError):
            return pickle.load(sys.stdin.buffer)
        return Closed()
