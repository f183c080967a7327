"""How much more of the host's memory a process could take. Linux only."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

#: For each version of cgroups: the files with limits, the file with the use, and the prefix of the
#: figures in ``memory.stat`` that include the groups beneath.
_VERSION_2 = ("memory.max", "memory.high"), "memory.current", ""
_VERSION_1 = ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"
#: Copies of files, which Linux drops before it kills for want of memory. Shared memory is not here.
_PAGE_CACHE = ("inactive_file", "active_file")


class Ram(NamedTuple):
    whose: str
    total: int
    available: int


def limits(pid: int, root: Path = Path("/")) -> Iterator[Ram]:
    """Yield the machine's memory, and that of every cgroup above the process that has a limit."""
    figures = _figures(root / "proc/meminfo")
    yield Ram("the machine", figures["MemTotal:"] * 1024, figures["MemAvailable:"] * 1024)
    for line in (root / f"proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        names, use, prefix = _VERSION_1 if controllers else _VERSION_2
        # In a container the process's own cgroup is mounted at the top.
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
            for name in names:
                with suppress(OSError, ValueError):  # There is no such file, or it says "max".
                    limit = int((folder / name).read_text())
                    used = int((folder / use).read_text())
                    stat = _figures(folder / "memory.stat")
                    used -= sum(stat.get(prefix + kind, 0) for kind in _PAGE_CACHE)
                    if limit < figures["MemTotal:"] * 1024:
                        yield Ram("its cgroup", limit, max(0, limit - used))


def file_cache(node: int, root: Path = Path("/")) -> int | None:
    """Return the bytes of a NUMA node that only hold copies of files, if that is known."""
    with suppress(OSError):
        text = (root / f"sys/devices/system/node/node{node}/meminfo").read_text()
        return 1024 * sum(map(int, re.findall(r"ctive\(file\): *(\d+) kB", text)))
    return None


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
