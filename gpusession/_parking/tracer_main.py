"""The process that makes the driver's calls, and holds a job's threads still meanwhile.

It is apart from the launcher so that no kill of that can cut a step in two. The launcher calls the
methods of `TracedJob` through a channel. If the launcher goes before the checkpoint, the job is let
go. After that it is held until it dies, or until another tracer takes over.
"""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from .._os import processes
from .._os.channel import Channel, Closed
from . import driver
from .driver import CHECKPOINTED, LOCKED, RUNNING, CheckpointError

assert sys.platform == "linux"

from .ptrace import HeldThreads  # noqa: E402

#: Seconds that the driver waits for the work that is on the GPU already.
_LOCK_TIMEOUT = 10
_ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
#: Another tracer sends this to take over.
STEP_ASIDE = signal.SIGUSR1


class _Refusal(Exception):
    def __init__(self, why: str, *, lasting: bool = False) -> None:
        self.reply = {"refused": why, "lasting": lasting}


class TracedJob:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._threads = HeldThreads()
        self._calls = ThreadPoolExecutor(2)
        #: For each process that uses the GPU, its state there and the driver's own thread.
        self._states: dict[int, int] = {}
        self._servers: dict[int, int] = {}
        #: Every process that is kept still, the first being the one whose end is the job's.
        self._members: list[int] = []
        #: The signals that were on their way already, as between the job's own processes.
        self._earlier: dict[int, set[int]] = {}
        self.is_committed = False

    def lock(self, pids: list[int]) -> None:
        for pid in pids:
            self._servers[pid] = self._call(driver.restore_thread, pid)
        for pid in pids:
            locking = self._calls.submit(driver.act, "Lock", pid, _LOCK_TIMEOUT * 1000)
            # Where processes share GPU memory, this hangs for as long as another of them is locked.
            if is_stuck := not self._finishes(locking, _LOCK_TIMEOUT + 5):
                self._unlock_all()
            self._finishes(locking)
            locking.result()
            self._states[pid] = LOCKED
            if is_stuck:
                raise _Refusal("the driver did not answer", lasting=len(pids) > 1)

    def hold(self, pids: list[int], launchers_session: int) -> None:
        self._members += pids
        for pid in pids:
            try:
                self._threads.take(pid, but=self._servers.values())
                self._earlier[pid] = set() if self.is_committed else processes.pending_signals(pid)
            except TimeoutError:
                raise _Refusal(f"its process {pid} did not stop") from None
            except PermissionError:
                if pid in self._servers:
                    why = f"its process {pid} may not be traced, or is under a debugger"
                    raise _Refusal(why, lasting=True) from None
                # Near a terminal, a stopped process would bring a hang-up on all of its group.
                with suppress(OSError):
                    if os.getsid(pid) != launchers_session:
                        os.kill(pid, signal.SIGSTOP)

    def checkpoint(self) -> None:
        self.is_committed = True
        self._threads.outlast_us(but=self._servers.values())
        for pid in self._states:
            self._call(driver.act, "Checkpoint", pid)
            self._states[pid] = CHECKPOINTED
        self._hold_servers()

    def take_over(self, pids: list[int], members: list[int], launchers_session: int) -> None:
        """Takes the job from a tracer that has gone, and has left it at any step or at none."""
        self.is_committed = True
        self._servers = dict.fromkeys(pids, 0)
        self.hold(members, launchers_session)
        for pid in pids:
            self._servers[pid] = self._call(driver.restore_thread, pid)
        self._free_servers()
        for pid in pids:
            self._states[pid] = self._call(driver.state, pid)
        self._hold_servers()

    def restore(self, is_persistent: bool) -> None:
        self._free_servers()
        for pid in [pid for pid, state in self._states.items() if state == CHECKPOINTED]:
            if not is_persistent:
                driver.keep_gpus_ready()
            self._call(driver.act, "Restore", pid)
            self._states[pid] = LOCKED
        if not set(self._states.values()) <= {RUNNING, LOCKED}:
            raise _Refusal("the driver has given it up", lasting=True)
        self.let_go()

    def let_go(self) -> None:
        self._unlock_all()
        self.is_committed = False
        _signal_all(signal.SIGCONT, self._members)
        self._threads.let_all_go()
        self._members.clear()

    def look(self) -> None:
        """Kills a held job that has been sent a signal to end.

        It cannot act on the signal, and its handler might call CUDA if it could.
        """
        self._threads.notice_changes()
        if not self.is_committed or not self._members:
            return
        self._threads.outlast_us(but=self._servers.values())  # A `SIGCONT` may have undone it.
        vital = {self._members[0], *self._servers}  # A helper takes its signal when it runs again.
        new = (processes.pending_signals(p) - self._earlier.get(p, set()) for p in vital)
        asked = _ENDING & set().union(*new)
        if asked or processes.stat(self._members[0]).gone:
            self._channel.send({"ended_by": min(asked, default=0)})
            _signal_all(signal.SIGKILL, self._threads.pids)
            os._exit(0)

    @property
    def is_held(self) -> bool:
        return self.is_committed and bool(self._members)

    def _hold_servers(self) -> None:
        for pid in self._servers.keys() & self._members:
            with suppress(OSError):
                self._threads.take(pid)

    def _free_servers(self) -> None:
        # All of them: a group with one stopped process gets a hang-up if its launcher dies.
        _signal_all(signal.SIGCONT, self._threads.pids)
        self._threads.outlast_us(but=self._servers.values())
        for thread in self._servers.values():
            self._threads.let_go(thread)

    def _unlock_all(self) -> None:
        for pid in [pid for pid, state in self._states.items() if state == LOCKED]:
            with suppress(CheckpointError):  # It has died.
                self._call(driver.act, "Unlock", pid)
            self._states[pid] = RUNNING

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        self._finishes(call := self._calls.submit(function, *arguments))
        return call.result()

    def _finishes(self, call: Future[Any], seconds: float = 2**31) -> bool:
        deadline = time.monotonic() + seconds
        while not wait([call], 0.1).done and time.monotonic() < deadline:
            self.look()
        return call.done()


def serve(channel_fd: str) -> None:
    serve_on(Channel(int(channel_fd)))


def main() -> None:
    """A launcher of release 46dd17f starts this function. See `gpusession._jobs`."""
    from .._jobs.old_channels import JsonLines

    serve_on(JsonLines())


def serve_on(channel: Channel) -> None:
    asked_aside: list[int] = []
    signal.signal(STEP_ASIDE, lambda number, _: asked_aside.append(number))
    for number in _ENDING:
        signal.signal(number, signal.SIG_IGN)
    job = TracedJob(channel)
    while True:
        if channel.poll(0.2):
            call = channel.receive()
            if isinstance(call, Closed):
                break
            channel.send(_obey(job, *call))
        job.look()
    if not job.is_committed:
        job.let_go()
    while job.is_held and not asked_aside:
        time.sleep(0.2)
        job.look()
    os._exit(0)


def _obey(job: TracedJob, method: str, *arguments: object) -> dict[str, object]:
    try:
        getattr(job, method)(*arguments)
    except CheckpointError as error:
        if error.code == driver.NOT_SUPPORTED:
            why = "the driver cannot move its memory, as with managed memory or MPS"
            return {"refused": f"{why} ({error})", "lasting": True}
        return {"refused": str(error), "lasting": False}
    except _Refusal as refusal:
        return refusal.reply
    return {}


def _signal_all(number: int, pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)
