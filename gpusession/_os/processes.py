"""What Linux tells about another process. Elsewhere nothing is known."""

from typing import NamedTuple

_EXITING = 0x4  # PF_EXITING


class Stat(NamedTuple):
    name: str = ""
    parent: int = 0
    stopped: bool = False
    #: Whether it has ended or is doing so. The driver lists such a process a while longer.
    gone: bool = True


def stat(pid: int) -> Stat:
    head, _, tail = read(pid, "stat").rpartition(b")")  # The name may hold brackets too.
    if len(fields := tail.split(None, 7)) < 8:
        return Stat()
    name = head.partition(b"(")[2].decode(errors="replace")
    return Stat(name, int(fields[1]), fields[0] in b"Tt", bool(int(fields[6]) & _EXITING))


def read(pid: int, file: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{file}", "rb", buffering=0) as opened:
            return opened.read()
    except OSError:
        return b""
