"""``gpusession run``: a command in the foreground."""

import os
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress

from .._caps import console
from .._claim.caller import Caller
from .._core.lifecycle import FAILURE, Conclusion, Ending, Finish, Kind, Stop
from .._launch import command
from .._launch.child import Child
from .._launch.lease_handle import OwnLease
from .._launch.spec import Spec, check_program
from .._os.files import current_folder
from .._store.recorder import Recorder
from .._store.transitions import NewJob
from ..errors import AcquireTimeoutError, GpuSessionError

if sys.platform == "win32":
    from .._os.windows.foreground import Foreground
    from .._os.windows.inputs import Inputs
else:
    from .._os.posix.foreground import Foreground
    from .._os.posix.inputs import Inputs

_NO_RETRY = (
    "it is not started again, since it may have read from a pipe. Its next run gets more memory. "
    "If it needs no input, add `< /dev/null`."
)


def run(spec: Spec) -> int:
    """Runs a command to its end, and returns its exit code, which is negative for a signal."""
    check_program(spec.argv[0])
    caller, folder = Caller(), current_folder()
    text, label = shlex.join(spec.argv), spec.request.label
    recorder = Recorder(
        NewJob(Kind.RUN, caller.asked_at, label, text, folder, spec.argv, spec.options)
    )
    lease = _claim(spec, caller, recorder)
    inputs = Inputs() if spec.request.auto else None
    while True:
        conclusion = _run_once(spec, lease, recorder, _Terminal(spec.argv, folder, inputs))
        if isinstance(conclusion, Finish):
            return _exit_code(conclusion)
        lease.release()
        recorder.note_process(os.getpid())  # While it is queued, `cancel` has only us to end.
        spec = spec.after_out_of_memory(conclusion.too_little)
        lease = _claim(spec, Caller(), recorder)


def _claim(spec: Spec, caller: Caller, recorder: Recorder) -> OwnLease:
    """Waits for the lease. A wait that ends without one is recorded."""
    try:
        return command.claim(spec, caller)
    except KeyboardInterrupt:
        recorder.conclude(Ending(stop=Stop.CTRL_C))
        raise
    except AcquireTimeoutError as error:
        recorder.conclude(Ending(stop=Stop.WAIT_TIMEOUT, note=error.problem))
        raise
    except GpuSessionError as error:
        if spec.request.too_little:  # A request that is refused at the outset never was a job.
            recorder.conclude(
                Ending(FAILURE, Stop.FAULT, f"It could not be started again. {error}")
            )
        raise


def _run_once(spec: Spec, lease: OwnLease, recorder: Recorder, terminal: "_Terminal") -> Conclusion:
    try:
        conclusion = command.CommandAttempt(spec, lease, recorder, terminal).run()
    except KeyboardInterrupt:  # It came before the command had started.
        recorder.conclude(Ending(stop=Stop.CTRL_C))
        raise
    finally:
        terminal.close()
    return conclusion or recorder.conclude(Ending(stop=Stop.CANCEL))


def _exit_code(finish: Finish) -> int:
    if finish.exit is not None:
        return finish.exit
    return -finish.signal if finish.signal else FAILURE


class _Terminal:
    """Starts the command in the foreground of our terminal, and passes signals on to it."""

    def __init__(self, argv: list[str], folder: str | None, inputs: Inputs | None) -> None:
        """*inputs* is given if the command may have to be started again."""
        self._argv, self._folder, self._inputs = argv, folder, inputs
        self._foreground: Foreground | None = None

    @property
    def signals(self) -> Mapping[int, float]:
        return self._foreground.signals if self._foreground else {}

    def spawn(self, keep_open: list[int]) -> Child:
        if self._folder and current_folder() is None:
            with suppress(OSError):  # It was deleted during the wait, and may have been made again.
                os.chdir(self._folder)
        self._foreground = Foreground(self._argv, keep_open)
        if self._inputs is None:
            # Our copies would hide it from the other end of a pipe when the command closes its own.
            null = os.open(os.devnull, os.O_RDWR)
            for fd in {0, 1}.difference(keep_open):
                os.dup2(null, fd)
        return Child(self._foreground.process)

    def reason_to_stop(self) -> None:
        """Returns None, since a signal for us is passed on and the command decides what to do."""

    def can_repeat(self) -> bool:
        if self._inputs and self._inputs.rewind():
            return True
        console.say(_NO_RETRY)
        return False

    def close(self) -> None:
        if self._foreground:
            self._foreground.close()
