"""``gpusession run``: a command in the foreground."""

import itertools
import os
import shlex
import sys
from contextlib import ExitStack
from functools import partial

from .._caps import console
from .._claim.caller import Caller
from .._history.record import Record, process_fields
from .._os.files import current_folder
from ..errors import AcquireTimeoutError
from .child import Child
from .spec import Spec, check_program
from .watch import Watch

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
    inputs = Inputs() if spec.request.auto else None
    for attempt in itertools.count(1):
        with ExitStack() as clean_up:
            record.fields["attempts"] = attempt
            code, fields = watch.see_through(
                record, partial(_start, spec, watch, clean_up), output=2
            )
            again = watch.deserves_more and inputs is not None and inputs.rewind()
            if watch.deserves_more and not again:
                console.say(_NO_RETRY)
            if not again:
                record.finish(**fields)
                break
        try:
            record.save(state="running", note=watch.make_way(), **process_fields(os.getpid()))
            watch = Watch(spec.after_out_of_memory(fields["memory"]), Caller())
        except BaseException:
            record.finish(**fields)
            raise
    return code


def _start(spec: Spec, watch: Watch, clean_up: ExitStack, keep_open: list[int]) -> Child:
    foreground = Foreground(spec.words, keep_open)
    clean_up.callback(foreground.close)
    watch.signals = foreground.signals
    if not spec.request.auto:  # Otherwise another attempt may need them.
        # Our copies would hide it from the other end of a pipe when the command closes its own.
        null = os.open(os.devnull, os.O_RDWR)
        for fd in {0, 1}.difference(keep_open):
            os.dup2(null, fd)
    return Child(foreground.process)
