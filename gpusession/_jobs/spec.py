"""A command, with the options that `run` and `submit` share."""

import os
import shutil
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._core.request import Request, parse_max_time, parse_request
from .._os.files import current_folder
from ..errors import InvalidRequestError
from . import command_checks, naming

#: As the command line gives them, and as the store keeps them. One that was not given is left out.
OPTIONS = (
    *("mem", "count", "devices", "model", "timeout", "label", "mps", "priority"),
    *("strict", "max_time"),
)
FAILURE, CANNOT_RUN, NOT_FOUND, TIMED_OUT = 125, 126, 127, 124


class CannotRun(InvalidRequestError):
    code = CANNOT_RUN


class Spec(NamedTuple):
    words: list[str]
    options: Mapping[str, Any]
    request: Request
    strict: bool
    max_time: float

    def after_out_of_memory(self, budget: int) -> "Spec":
        """`--timeout` is for the first attempt. By now the job has begun."""
        return self._replace(request=self.request._replace(too_little=budget, timeout=None))


def parse_spec(words: list[str], options: Mapping[str, Any], label: str | None = None) -> Spec:
    if unknown := sorted(options.keys() - set(OPTIONS)):
        raise InvalidRequestError(
            f"This job has the option {unknown[0]!r}, from a later release.",
            fix="Upgrade gpusession in this environment.",
        )
    arguments = {
        name: value for name, value in options.items() if name not in ("strict", "max_time")
    }
    arguments["label"] = options.get("label") or label or naming.label(words)
    limits = bool(options.get("strict")), parse_max_time(options.get("max_time"))
    identity = naming.identity_of_command(words, current_folder(), options)
    return Spec(words, options, parse_request(**arguments)._replace(identity=identity), *limits)


def check_program(program: str) -> None:
    """A mistake in it should be known before a wait of hours, and not after it."""
    if shutil.which(program) is None:
        there = os.path.dirname(program) and os.path.exists(program)
        problem = "not executable" if there else "command not found"
        error = CannotRun(f"{program}: {problem}.{command_checks.hint(program)}")
        error.code = CANNOT_RUN if there else NOT_FOUND
        raise error
