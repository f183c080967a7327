"""The folder that all users share, and the one lock under which decisions are made."""

import errno
import os
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from .._core import queue
from .._core.model import Lease
from .._core.text import inert
from .._os.descriptors import Descriptor
from .._os.files import Location, fresh_id
from .._os.job_control import DeferredStop
from .._os.native import Folder, is_at, locks, system
from ..errors import AcquireTimeoutError, GpuSessionError, LedgerError
from .entry import Entry
from .location import FOLDER_VARIABLE
from .scan import Contents, scan, unregistered

T = TypeVar("T")

_LOCK = "lock"
_STAMP = 128
_MOST_READS = 8
#: A decision takes milliseconds. Whoever keeps the lock for this many seconds is stuck.
_STUCK = 1.0
#: Seconds between two tries for the lock: at first, at most for each process that has been seen to
#: hold it meanwhile, and at most in all.
_FIRST_PAUSE, _PAUSE_PER_HOLDER, _LONGEST_PAUSE = 0.0001, 0.05, 1.0

_ADVICE = {
    errno.ENOSPC: "Free some space on its disk",
    errno.EDQUOT: "Free some of this user's quota",
    errno.EROFS: "Mount it writable",
    errno.EACCES: system.HOW_TO_SHARE,
    errno.ELOOP: "Remove the link: links there are never followed",
    errno.ENOTDIR: "Remove the file or link that has its name",
    errno.EMFILE: "Close some files in this process, or raise `ulimit -n`",
}


class LockLost(LedgerError):
    """Someone else may have decided at the same time, so what was granted cannot stand."""


class Ledger:
    """Reads the shared folder, takes its lock, and wakes those who wait in it."""

    def __init__(self, location: Location) -> None:
        self.location = location

    def read(self, uuids: Collection[str]) -> Contents:
        """Read the entries. It takes no lock and writes nothing, so it never holds up a claim."""
        entries = None
        # A lease that is granted in mid-read looks unregistered, until the next read lists it.
        for _ in range(_MOST_READS):
            with self.errors():
                try:
                    with Folder(self.location) as folder:
                        contents = scan(folder, uuids)
                except FileNotFoundError:
                    contents = Contents()
            lost = unregistered(self.location, contents, uuids)
            if not lost or contents.files == entries:
                break
            entries = contents.files
        contents.leases += lost
        return contents

    def locked(
        self,
        work: Callable[[Folder], T],
        deadline: float | None,
        waiting: Callable[[str | None], None] = lambda _: None,
    ) -> T:
        """Do *work* under the lock. Until then *waiting* is called, with a stuck holder's name.

        It is no context manager, because Ctrl-C can strike in one before its clean-up begins. In a
        notebook the lock would then stay taken, and freeze the machine.
        """
        opened: list[Folder | Descriptor] = []
        stop = DeferredStop()
        with self.errors():
            try:
                try:
                    folder, lock = self._take_lock(opened, stop, deadline, waiting)
                    result = work(folder)
                    if not is_at(lock.fd, self.location, _LOCK):
                        raise LockLost(
                            f"The lock of {self.location.path} was deleted while in use."
                        )
                    return result
                finally:
                    _let_go(opened, stop)
            finally:
                _let_go(opened, stop)  # Ctrl-C may have cut the first short.

    def stuck_holder(self) -> str | None:
        """Name the process that keeps the lock for longer than any decision takes, if any does."""
        with suppress(OSError), Folder(self.location) as folder:
            stamps = set()
            for _ in range(2):  # One that has only just taken it has not yet written its name.
                with folder.open(_LOCK) as lock:
                    if time.time() - os.fstat(lock.fd).st_mtime < _STUCK or not lock.is_held():
                        return None
                    stamps.add(locks.read_start(lock.fd, _STAMP))
                time.sleep(0.05)
            return _holder(stamps.pop()) if len(stamps) == 1 else None
        return None

    def is_locked_by(self, pids: Collection[int]) -> bool:
        """Whether one of these processes has the lock just now."""
        with suppress(OSError, ValueError), Folder(self.location) as f, f.open(_LOCK) as lock:
            return int(locks.read_start(lock.fd, _STAMP).split(b" ")[0]) in pids and lock.is_held()
        return False

    def save(self, entry: Entry[Lease]) -> None:
        """Write an entry under the lock. It raises rather than wait for a holder that is stuck."""
        self.locked(entry.write, deadline=time.monotonic())

    def sweep(self, folder: Folder, contents: Contents, lingers: Callable[[Lease], bool]) -> None:
        """Clear away the dead, but for a note of those whose memory may be mistaken for others'."""
        for file in contents.litter:
            folder.remove(file)
        for lease in contents.dead:
            file = contents.files.pop(lease.id)
            if lingers(lease):
                note = file.replace("lease", "gone", 1)
                with suppress(OSError):
                    folder.rename(file, note)
                    folder.stamp(note)
                    contents.gone.append(lease._replace(ended=time.time()))
            else:
                folder.remove(file)
                folder.remove(f"{lease.id}.json")

    def wake(self, waiters_files: Iterable[str]) -> None:
        """Wake the waiters that have these files."""
        for file in waiters_files:
            # It is opened for reading as well, so that there can be no SIGPIPE.
            with (
                suppress(OSError),
                Folder(self.location) as folder,
                folder.open(file, os.O_RDWR) as fifo,
            ):
                if stat.S_ISFIFO(os.fstat(fifo.fd).st_mode):
                    os.write(fifo.fd, b"!")

    def wake_lookouts(self) -> None:
        """Have the line looked at, after a change that closes nothing that a lookout watches."""
        with suppress(LedgerError):
            contents = self.read(())
            self.wake(contents.files[waiter.id] for waiter in queue.lookouts(contents.waiters))

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turn an `OSError` in the block into a `LedgerError` with advice."""
        try:
            yield
        except OSError as error:
            # No errno: a time-out of ours, or an alarm of the caller's.
            if isinstance(error, GpuSessionError) or error.errno is None:
                raise
            advice = _ADVICE.get(error.errno, "Mend it")
            file = f" ({error.filename})" if error.filename == _LOCK else ""
            raise LedgerError(
                f"The ledger {self.location.path} cannot be used: {error.strerror}{file}.",
                fix=f"{advice}; or set {FOLDER_VARIABLE}, for all users alike, to a folder they "
                "share.",
            ) from error

    def _take_lock(
        self,
        opened: list[Folder | Descriptor],
        stop: DeferredStop,
        deadline: float | None,
        waiting: Callable[[str | None], None],
    ) -> tuple[Folder, Descriptor]:
        def attempt() -> tuple[Folder, Descriptor]:
            _let_go(opened, stop)
            opened.append(folder := Folder(self.location, create=True))
            opened.append(lock := folder.open_shared(_LOCK))
            self._wait_for(lock, stop, deadline, waiting)
            return folder, lock

        for _ in range(20):
            # The folder may be deleted, or replaced by someone who made it at the same moment.
            with suppress(FileNotFoundError):
                return attempt()
        return attempt()

    def _wait_for(
        self,
        lock: Descriptor,
        stop: DeferredStop,
        deadline: float | None,
        waiting: Callable[[str | None], None],
    ) -> None:
        """Take the lock. It polls, because a blocking lock could not honour a time-out.

        The more processes get the lock first, the more seldom it tries. Hundreds that all tried
        often would leave the holder no CPU time to finish in.
        """
        found = os.fstat(lock.fd)
        if not stat.S_ISREG(found.st_mode):
            raise OSError(errno.EINVAL, "it is not a plain file", _LOCK)
        stamp, since = None, time.monotonic()
        pause, longest_pause = _FIRST_PAUSE, 0.0
        stop.begin()
        while not lock.try_lock():
            stop.end()
            self._check_still_there(lock)
            now, seen = time.monotonic(), locks.read_start(lock.fd, _STAMP)
            if seen != stamp:
                stamp, since = seen, now
                longest_pause = min(longest_pause + _PAUSE_PER_HOLDER, _LONGEST_PAUSE)
            stuck = _holder(seen) if now - since > _STUCK else None
            if stuck and deadline is not None and now >= deadline:
                raise AcquireTimeoutError(
                    f"The ledger {self.location.path} is locked by {stuck}.",
                    fix="That process is stopped or hung: resume or end it.",
                )
            waiting(stuck)
            time.sleep(pause)
            pause = min(pause * 1.5, longest_pause)
            stop.begin()
        self._check_still_there(lock)
        if found.st_nlink == 1:  # A planted hard link must not make us write to another file.
            with suppress(OSError):
                mine = f"{os.getpid()} {system.uid()} {fresh_id()}"
                locks.write_start(lock.fd, mine.encode().ljust(_STAMP))

    def _check_still_there(self, lock: Descriptor) -> None:
        if not is_at(lock.fd, self.location, _LOCK):
            raise FileNotFoundError(errno.ENOENT, "it keeps being deleted")


def _let_go(opened: list[Folder | Descriptor], stop: DeferredStop) -> None:
    for item in reversed(opened):
        item.close()
    stop.end()


def _holder(stamp: bytes) -> str:
    """Name the process that has written this stamp into the lock file."""
    pid, _, rest = inert(stamp.decode(errors="replace")).partition(" ")
    uid, _, _ = rest.partition(" ")
    return system.describe(pid, uid) if pid.isdigit() else "an unknown process"
