"""Optuna studies with a process and a lease for each trial.

The study stays in the caller, so any storage works. Each trial runs there through Optuna's own
``optimize``, in a thread that answers the questions of the trial's process.
"""

import functools
import itertools
import math
import pickle
import queue
import select
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any, SupportsFloat

import optuna

from .._core.durations import parse_duration
from .._core.request import parse_count
from .._executor.executor import Executor
from .._executor.naming import Alias
from .._executor.setup.libraries import imported_frameworks
from .._executor.worker import RemoteTraceback
from .._os.channel import Channel
from .._store.recorder import note_own_arguments
from ..errors import GpuSessionError, InvalidRequestError
from . import _remote as remote
from ._remote import Pickled, Remote
from ._termination import DeferredTermination

__all__ = ["optimize"]

#: How many tasks are queued at a time. Each becomes a trial only when it has its lease.
_AHEAD = 8
#: So many crashes in a row are no accident, and a study with no end would go on for ever.
_MOST_CRASHES = 20
_OUR_NAMES = {"n_jobs": "max_workers", "show_progress_bar": "progress"}


def optimize(
    study: optuna.Study,
    objective: Callable[[optuna.Trial], float | Sequence[float]],
    n_trials: int | None = None,
    *,
    mem: float | int | str | None = None,
    timeout: float | str | None = None,
    catch: Iterable[type[Exception]] | type[Exception] = (),
    callbacks: Iterable[Callable[[optuna.Study, optuna.trial.FrozenTrial], None]] | None = None,
    **options: Any,
) -> None:
    """Like ``study.optimize``, with as many trials at once as the GPUs have room for.

    A trial whose process crashes or is killed fails, and the others go on.

    Args:
        n_trials: With None, it goes on until *timeout*, ``study.stop()`` or Ctrl-C.
        mem: Each trial's budget, as for `Executor`.
        timeout: No trial starts after this long.
        catch: The exceptions that fail only their own trial. Any other is raised here, once the
            running trials have ended.
        callbacks: They run in this process, one at a time, after each trial.
        options: Other arguments of `Executor`. The default for ``preload`` is the frameworks that
            this process has imported.
    """
    for theirs in _OUR_NAMES.keys() & options.keys():
        raise InvalidRequestError(
            f"optimize() does not take {theirs}.",
            fix=f"Leave it out, or give {_OUR_NAMES[theirs]}.",
        )
    count = math.inf if n_trials is None else n_trials and parse_count("n_trials", n_trials)
    seconds = math.inf if timeout is None else parse_duration("timeout", timeout)
    options.setdefault("preload", [*imported_frameworks(), __name__])
    settings = {
        "catch": (_Crash, *(catch if isinstance(catch, Iterable) else [catch])),
        "callbacks": list(callbacks or ()),
    }
    _Search(study, objective, settings, time.monotonic() + seconds).run(
        Executor(mem, **options), count
    )


class _Crash(GpuSessionError):
    """The trial's process has ended without an answer."""


@dataclass
class _Outcome:
    """What the objective has returned, or its `optuna.TrialPruned`."""

    pickled: bytes


class _Slot:
    """One task, which runs one trial."""

    def __init__(self, future: Future[None]) -> None:
        self.future = future
        self.thread: threading.Thread | None = None
        #: One for each attempt, since ``mem="auto"`` may repeat it. None follows the last.
        self.channels: queue.SimpleQueue[Channel | None] = queue.SimpleQueue()
        future.add_done_callback(lambda _: self.channels.put(None))


class _Search:
    def __init__(
        self, study: optuna.Study, objective: Any, settings: dict[str, Any], deadline: float
    ) -> None:
        self._study, self._objective, self._settings = study, objective, settings
        self._deadline = deadline
        self._slots: dict[int, _Slot] = {}
        #: Held for all work on the study, so that samplers and callbacks never run side by side.
        self._lock = threading.Lock()
        self._is_stopped = False
        #: Whether the running trials are being ended, because this process is on its way out.
        self._is_aborted = False
        self._crashes_in_a_row = 0
        self._errors: list[BaseException] = []

    def run(self, pool: Executor, count: float) -> None:
        pickled = remote.dumps(self._objective, {"study": self._study})
        numbers = itertools.takewhile(lambda n: n < count, itertools.count())
        with ExitStack() as stack:
            termination = stack.enter_context(DeferredTermination())
            stack.callback(self._join)
            # Not under TMPDIR, which may be too long for the address of a socket.
            address = f"{stack.enter_context(tempfile.TemporaryDirectory(dir='/tmp'))}/study"
            stack.enter_context(pool)
            listener = stack.enter_context(socket.socket(getattr(socket, "AF_UNIX")))  # noqa: B009
            listener.bind(address)
            listener.listen()
            stack.callback(self._abort, pool)
            while not termination.received:
                self._forget_finished()
                waiting = sum(slot.thread is None for slot in self._slots.values())
                wanted = 0 if self._is_over else _AHEAD - waiting
                for number in itertools.islice(numbers, wanted):
                    run = functools.partial(_run_trial, pickled, address, number)
                    self._slots[number] = _Slot(
                        pool.submit(Alias(run, self._objective, address + str(number)))
                    )
                if not self._slots:
                    break
                if select.select([listener], [], [], 0.05)[0]:
                    self._accept(Channel(listener.accept()[0].detach()))
        if self._errors:
            raise self._errors[0]

    @property
    def _is_over(self) -> bool:
        return self._is_stopped or bool(self._errors) or time.monotonic() >= self._deadline

    def _stop(self) -> None:
        self._is_stopped = True
        for slot in self._slots.values():
            slot.future.cancel()

    def _abort(self, pool: Executor) -> None:
        """Ends the trials that are left, so that Optuna marks them as failed while it still can."""
        self._stop()
        if self._slots:
            self._is_aborted = True
            pool._dispatcher.abort()

    def _join(self) -> None:
        for slot in self._slots.values():
            if slot.thread:
                slot.thread.join()

    def _forget_finished(self) -> None:
        if self._is_over:
            self._stop()
        for number, slot in list(self._slots.items()):
            if slot.future.done() and not (slot.thread and slot.thread.is_alive()):
                del self._slots[number]
                if not slot.thread and not slot.future.cancelled():  # As after a refused request.
                    self._errors += filter(None, [slot.future.exception()])

    def _accept(self, channel: Channel) -> None:
        slot = self._slots.get(channel.receive())  # A task first sends the number of its slot.
        if slot is None:
            channel.close()
            return
        slot.channels.put(channel)
        if slot.thread is None:
            slot.thread = threading.Thread(target=self._optimize_once, args=[slot], daemon=True)
            slot.thread.start()

    def _optimize_once(self, slot: _Slot) -> None:
        with ExitStack() as channels, self._lock:
            try:
                if not self._is_over:
                    serve = functools.partial(self._serve, slot, channels)
                    self._study.optimize(serve, n_trials=1, **self._settings)
            except BaseException as error:
                self._errors.append(error)
            self._notice_stop()
        while channel := slot.channels.get():  # One that was never served is told so by this.
            channel.close()

    def _serve(self, slot: _Slot, channels: ExitStack, trial: optuna.Trial) -> Any:
        staying = {"trial": trial, "study": self._study, "storage": trial.storage}
        while channel := self._unlocked(slot.channels.get):
            # The process keeps its lease until this closes, so the next trial sees its result.
            channels.callback(channel.close)
            channel.send(trial.number)
            while isinstance(message := self._unlocked(channel.receive), Pickled):
                channel.send(remote.answer(message, staying))
            if isinstance(message, _Outcome):
                self._crashes_in_a_row = 0
                if isinstance(outcome := pickle.loads(message.pickled), optuna.TrialPruned):
                    raise outcome
                return outcome
        slot.channels.put(None)
        error = slot.future.exception() or GpuSessionError("The trial gave no result.")
        if self._is_aborted:
            raise _Crash("The study was interrupted.")
        if isinstance(error, GpuSessionError) and not isinstance(error.__cause__, RemoteTraceback):
            self._crashes_in_a_row += 1
            if self._crashes_in_a_row < _MOST_CRASHES:
                raise _Crash(error.problem) from None
            raise GpuSessionError(f"{_MOST_CRASHES} trials in a row have crashed. {error.problem}")
        raise error

    def _unlocked(self, wait: Callable[[], Any]) -> Any:
        self._notice_stop()
        self._lock.release()
        try:
            return wait()
        finally:
            self._lock.acquire()

    def _notice_stop(self) -> None:
        """Before the lock is let go, since the next trial's ``optimize`` clears the flag."""
        self._is_stopped |= self._study._stop_flag
        self._study._stop_flag = False


class _RemoteTrial(Remote):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return optuna.Trial

    def report(self, value: SupportsFloat, step: int) -> None:
        """A tensor must not travel, since unpickling it would start CUDA in the caller."""
        self.__getattr__("report")(_plain(value), step)

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        """A function comes back as a copy, and the objective must get its own."""
        chosen = self.__getattr__("suggest_categorical")(name, choices)
        if isinstance(chosen, FunctionType):
            return next(
                (c for c in choices if getattr(c, "__code__", 0) == chosen.__code__), chosen
            )
        return chosen

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """As inside a saved model."""
        return optuna.trial.FixedTrial, (self.params, self.number)


def _run_trial(objective: bytes, address: str, number: int) -> None:
    try:
        channel = Remote.connect(address)
    except OSError:  # The study has ended.
        return
    channel.send(number)
    trial_number = channel.receive()
    if not isinstance(trial_number, int):
        return
    note_own_arguments(f"trial {trial_number}")
    try:
        value = pickle.loads(objective)(_RemoteTrial("trial"))
        outcome = list(map(_plain, value)) if isinstance(value, Sequence) else _plain(value)
    except optuna.TrialPruned as pruned:
        outcome = optuna.TrialPruned(str(pruned))
    channel.send(_Outcome(pickle.dumps(outcome)))
    channel.receive()


def _plain(value: Any) -> Any:
    """What is no number goes as its text, which Optuna then refuses in its own words."""
    with suppress(Exception):
        return float(value)
    return None if value is None else repr(value)
