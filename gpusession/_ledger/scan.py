"""Reading the ledger: which entries are alive, and what they say. It takes no lock."""

import errno
import functools
import os
import time
from collections.abc import Collection

from .._core.accounting import CLEAR_UP
from .._core.model import Lease, Offer, Part, Waiter
from .._core.text import inert
from .._os import processes
from .._os.files import Location, out_of_resources
from .._os.native import Folder, locks, system
from . import byte_locks, records
from .records import Name

MOST_ENTRIES = 4096
#: A waiter touches its entry this often, in seconds, and counts as stopped after `STALE`.
HEARTBEAT = 1.8
STALE = 3.0
#: A lease that says it is working also touches its entry, at least this often.
_WORK_LAPSES = 6.0

_MOST_FILES = 5 * MOST_ENTRIES
#: The suffixes of the files that belong to an entry, and of those that are still being made.
_COMPANIONS, _DRAFTS = ("json", "park", "pause"), ("tmp", "new")

# Most records are the same from one scan to the next. The key is the content, so nothing is stale.
_decode = functools.lru_cache(maxsize=1024)(records.decode)
_parse_name = functools.lru_cache(maxsize=2048)(records.parse_name)


class Contents:
    """What one scan of the ledger has found."""

    def __init__(self) -> None:
        self.leases: list[Lease] = []
        self.waiters: list[Waiter] = []
        self.gone: list[Lease] = []
        #: Leases found dead just now, and files that nothing needs any more.
        self.dead: list[Lease] = []
        self.litter: list[str] = []
        #: The file that each entry locks, by id.
        self.files: dict[str, str] = {}


def scan(folder: Folder, uuids: Collection[str]) -> Contents:
    """Read every entry in the folder. *uuids* are the GPUs that an unreadable lease may hold."""
    files = folder.names(_MOST_FILES + 1)
    if len(files) > _MOST_FILES:
        raise OSError(errno.EFBIG, f"it holds more than {_MOST_FILES} files")
    contents, names, others = Contents(), {}, []
    for file in files:
        if name := _parse_name(file):
            names[file] = name
        else:
            others.append(file)
    _read_entries(folder, names, uuids, contents)
    if offers := _read_companions(folder, others, contents):
        contents.leases = [
            lease if lease.released else lease._replace(offer=offers.get(lease.id))
            for lease in contents.leases
        ]
    if paused := {file.removesuffix(".pause") for file in others if file.endswith(".pause")}:
        contents.leases = [
            _with_pause(folder, lease) if lease.id in paused else lease for lease in contents.leases
        ]
    return contents


def unregistered(location: Location, contents: Contents, uuids: Collection[str]) -> list[Lease]:
    """Find leases whose entries were deleted. Like unreadable ones, they claim their GPUs whole."""
    ids: dict[str, list[str]] = {uuid: [] for uuid in uuids}
    for lease in [*contents.leases, *contents.dead, *contents.gone]:
        for uuid in lease.parts:
            if uuid in ids:
                ids[uuid].append(lease.id)
    lost = byte_locks.unexplained(location, ids)
    return [Lease(f"unregistered-{uuid}", None, {uuid: Part(0)}) for uuid in lost]


def is_stale(modified: float) -> bool:
    """Whether a file that should be touched all the time has been left alone for too long."""
    # A time in the future means that the clock was set back. That must not keep it fresh for ever.
    return abs(time.time() - modified) > STALE


def _read_entries(
    folder: Folder, names: dict[str, Name], uuids: Collection[str], contents: Contents
) -> None:
    """Sort the entries, whose *names* are given by file, into *contents*."""
    # The records are read before the locks are tested, since a holder unlocks first and removes
    # its record second. The other order would find a live lease that has no record.
    found = folder.visit_each([f"{name.id}.json" for name in names.values()], _read_record)
    states = folder.visit_each(list(names), _lock_and_time)
    for (file, name), record, state in zip(names.items(), found, states, strict=True):
        if isinstance(record, OSError):
            if out_of_resources(record):
                raise record
            record = b""
        if isinstance(state, OSError):
            _add_unopened(file, name, state, uuids, contents)
        elif _add_entry(folder, name, _decode(name, record), state, uuids, contents):
            contents.files[name.id] = file
        else:
            contents.litter.append(file)


def _add_entry(
    folder: Folder,
    name: Name,
    entry: Lease | Waiter | None,
    state: tuple[bool, float],
    uuids: Collection[str],
    contents: Contents,
) -> bool:
    """Add an entry to the list in which it belongs. Returns False if it is only litter."""
    alive, modified = state
    if name.kind == "lease" and alive:
        if isinstance(entry, Lease):
            contents.leases.append(_with_idleness(entry, modified))
        else:
            contents.leases.append(_unreadable(name, uuids))
    elif name.kind == "lease" and isinstance(entry, Lease):
        contents.dead.append(entry)
    elif (
        name.kind == "gone" and isinstance(entry, Lease) and abs(time.time() - modified) < CLEAR_UP
    ):
        contents.gone.append(entry._replace(ended=modified))
    elif name.kind == "wait" and alive:
        if isinstance(entry, Waiter):  # One that cannot be read takes nothing, so it is passed.
            turn = max(entry.arrival, folder.modified(f"{name.id}.json") or 0)
            stopped = is_stale(modified)
            # `_replace` is several times slower.
            id, holder, want, arrival, _, _, barred, sees_rules = entry
            waiter = Waiter(id, holder, want, arrival, turn, stopped, barred, sees_rules)
            contents.waiters.append(waiter)
    else:
        return False
    return True


def _add_unopened(
    file: str, name: Name, error: OSError, uuids: Collection[str], contents: Contents
) -> None:
    """Deal with an entry whose lock could not be tested."""
    if out_of_resources(error) or error.filename is None:  # With no name, the test itself failed.
        raise error
    if not isinstance(error, PermissionError):
        contents.litter.append(file)  # A link, a socket, or already removed.
    elif name.kind == "lease":
        contents.leases.append(_unreadable(name, uuids))  # It may be alive.
        contents.files[name.id] = file


def _read_record(fd: int) -> bytes:
    return os.read(fd, records.LARGEST_RECORD + 1)


def _lock_and_time(fd: int) -> tuple[bool, float]:
    """Return whether someone holds an entry's lock, and when the entry was last touched."""
    return not locks.try_shared_lock(fd), os.fstat(fd).st_mtime


def _read_companions(
    folder: Folder, files: list[str], contents: Contents
) -> dict[str, Offer | None]:
    """Note which of the files beside the entries are litter, and return the offers by lease."""
    offers = {}
    for file in files:
        id, _, suffix = file.partition(".")
        is_listed = id in contents.files
        if is_listed and suffix == "park":
            # An offer is touched each second, so that one whose launcher is gone or stopped lapses.
            if not is_stale((folder.modified(file) or 0) / 1e9):
                offers[id] = records.decode_offer(folder.read(file, 64))
            continue
        is_unused = suffix in _DRAFTS or (suffix in _COMPANIONS and not is_listed)
        if is_unused and records.is_id(id):
            contents.litter.append(file)
    return offers


def _with_pause(folder: Folder, lease: Lease) -> Lease:
    file = records.pause_file(lease.id)
    if is_stale((folder.modified(file) or 0) / 1e9):
        return lease
    whom = inert(folder.read(file, 400).decode(errors="replace"))
    return lease._replace(paused_for=whom or None, working=False, idle_since=None)


def _with_idleness(lease: Lease, last_work: float) -> Lease:
    """Mark the lease as idle if it has done no work for long enough.

    A holder touches its entry while it works, so one that is stopped falls idle by itself.
    """
    if lease.working and time.time() - last_work > _WORK_LAPSES:  # Its watcher is gone or stopped.
        lease = lease._replace(working=None)
    if lease.idle_after is None or time.time() - last_work <= lease.idle_after:
        return lease
    # A command goes on when its `gpusession run` is killed or stopped, and then nobody watches it.
    pid, watcher = lease.holder.pid if lease.holder else 0, lease.watcher or 0
    if watcher != pid and system.on_host() and not processes.stat(pid).stopped:  # noqa: SIM102
        if not system.exists(watcher) or processes.stat(watcher).stopped:
            return lease
    return lease._replace(idle_since=last_work)


def _unreadable(name: Name, uuids: Collection[str]) -> Lease:
    return Lease(name.id, None, {uuid: Part(0) for uuid in uuids if name.covers(uuid)})
