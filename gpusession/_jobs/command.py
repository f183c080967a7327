"""``gpusession run``: a command in the foreground."""

import os
import shlex
import sys
from contextlib import ExitStack

from .._claim.caller import Caller
from .._history.record import Record, current_folder
from ..errors import AcquireTimeoutError
from .child import Child
from .spec import Spec, check_program
from .watch import Watch

if sys.platform == "win32":
    from .._os.windows.foreground import Foreground
else:
    from .._os.posix.foreground import Foreground


def run(spec: Spec) -> int:
    """Gives the command's exit code, which is negative for a signal."""
    check_program(spec.words[0])
    caller = Caller()
    record = Record(
        kind="run",
        label=spec.request.label,
        command=shlex.join(spec.words),
        words=spec.words,
        options=spec.options,
        folder=current_folder(),
        submitted=caller.asked_at,
    )
    try:
        watch = Watch(spec, caller)
    except AcquireTimeoutError as error:
        record.finish("cancelled", note=error.problem)
        raise
    with ExitStack() as clean_up:

        def start(keep_open: list[int]) -> Child:
            foreground = Foreground(spec.words, keep_open)
            clean_up.callback(foreground.close)
            # Our copies would hide it from the other end of a pipe when the command closes its own.
            null = os.open(os.devnull, os.O_RDWR)
            for fd in {0, 1}.difference(keep_open):
                os.dup2(null, fd)
            return Child(foreground.process)

        record.fields["attempts"] = 1
        code, fields = watch.see_through(record, start, output=2)
        record.finish(**fields)
    return code
