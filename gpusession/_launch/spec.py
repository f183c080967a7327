"""A command, with the options that `run` and `submit` share."""

import os
import shutil
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._core.lifecycle import CANNOT_RUN, NOT_FOUND
from .._core.request import Request, parse_max_time, parse_request
from ..errors import InvalidRequestError
from . import command_checks, naming
from .attempt import Limits

#: As the command line gives them, and as the store keeps them. One that was not given is left out.
OPTIONS = (
    *("mem", "count", "devices", "model", "timeout", "label", "mps", "priority"),
    *("strict", "max_time"),
)
#: A batch has this option if the runner of release 46dd17f would die of it, or would run it in
#: the wrong way. That runner leaves a batch alone which has an option that it does not know.
TOO_NEW = "too_new"
STORED_OPTIONS = frozenset({*OPTIONS, TOO_NEW})


class CannotRun(InvalidRequestError):
    code = CANNOT_RUN


class Spec(NamedTuple):
    argv: list[str]
    options: Mapping[str, Any]
    request: Request
    limits: Limits

    def after_out_of_memory(self, budget: int) -> "Spec":
        """Returns the spec of the next attempt, to which `--timeout` no longer applies."""
        request = self.request._replace(too_little=budget, timeout=None, was_accepted=True)
        return self._replace(request=request)


def parse_spec(
    argv: list[str], options: Mapping[str, Any], folder: str | None, label: str | None = None
) -> Spec:
    """Checks the options of a command that is to run in *folder*. *label* replaces theirs."""
    if unknown := sorted(options.keys() - STORED_OPTIONS):
        raise InvalidRequestError(
            f"This job has the option {unknown[0]!r}, from a later release.",
            fix="Upgrade gpusession in this environment.",
        )
    not_of_the_request = "strict", "max_time", TOO_NEW
    arguments = {name: value for name, value in options.items() if name not in not_of_the_request}
    arguments["label"] = label or options.get("label") or naming.label(argv)
    limits = Limits(parse_max_time(options.get("max_time")), bool(options.get("strict")))
    identity = naming.identity_of_command(argv, folder, options)
    request = parse_request(**arguments)._replace(identity=identity, max_time=limits.max_time)
    return Spec(argv, options, request, limits)


def check_program(program: str) -> None:
    """Raises if the program cannot be run, so that this is known before a wait of hours."""
    if shutil.which(program) is None:
        exists = os.path.dirname(program) and os.path.exists(program)
        problem = "not executable" if exists else "command not found"
        error = CannotRun(f"{program}: {problem}.{command_checks.hint(program)}")
        error.code = CANNOT_RUN if exists else NOT_FOUND
        raise error
