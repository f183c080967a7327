"""What Linux tells about another process. Elsewhere nothing is known.

A claim needs this before its grant, so it does without psutil, which is slow to import.
"""

import os
from typing import NamedTuple

_EXITING = 0x4  # PF_EXITING
_TICKS_A_SECOND = 100
_MASKS = [b"ShdPnd:"], [b"SigIgn:"]


class Stat(NamedTuple):
    name: str = ""
    parent: int = 0
    stopped: bool = False
    #: Whether it has ended or is doing so. The driver lists such a process a while longer.
    gone: bool = True
    cpu_seconds: float = 0.0


def stat(pid: int) -> Stat:
    """Read a process's line in ``/proc``. One that cannot be read counts as gone."""
    head, _, tail = read(pid, "stat").rpartition(b")")  # The name may hold brackets too.
    if len(fields := tail.split(None, 13)) < 14:
        return Stat()
    name = head.partition(b"(")[2].decode(errors="replace")
    exiting, ticks = bool(int(fields[6]) & _EXITING), int(fields[11]) + int(fields[12])
    return Stat(name, int(fields[1]), fields[0] in b"Tt", exiting, ticks / _TICKS_A_SECOND)


def owner(pid: int) -> int | None:
    """Return the real user ID of a process, or None if it is gone or hidden."""
    for line in read(pid, "status").split(b"\n"):
        if line.startswith(b"Uid:"):
            return int(line.split()[1])
    return None


def descends_from(ancestor: int) -> bool:
    """Whether this process is *ancestor* or one of its descendants."""
    pid = os.getpid()
    while pid not in (0, ancestor):
        pid = stat(pid).parent
    return pid == ancestor


def pending_signals(pid: int) -> set[int]:
    """Return the signals that a process has been sent, has not yet taken, and does not ignore."""
    lines = (line.split() for line in read(pid, "status").splitlines())
    masks = {words[0]: int(words[1], 16) for words in lines if words[:1] in _MASKS}
    waiting = masks.get(b"ShdPnd:", 0) & ~masks.get(b"SigIgn:", 0)
    return {number for number in range(1, 32) if waiting >> (number - 1) & 1}


def read(pid: int, file: str) -> bytes:
    """Read one of a process's files in ``/proc``. One that cannot be read gives no bytes."""
    try:
        with open(f"/proc/{pid}/{file}", "rb", buffering=0) as opened:
            return opened.read()
    except OSError:
        return b""
