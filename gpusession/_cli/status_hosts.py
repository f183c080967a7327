"""``gpusession status --hosts``: asks several servers at once, through ssh."""

import dataclasses
import json
import tempfile
import time
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import IO, Any

from rich.text import Text

from .._core.text import inert
from .._launch.child import Child
from .._os import ssh
from .._status import Status
from ..errors import GpuSessionError

#: Seconds in which a host has to let us in and answer.
_TIMEOUT = 8

Report = dict[str, Any]


class Hosts:
    """The reports of several servers. The constructor blocks until it has them all."""

    #: Seconds between two looks under `--watch`. Each is a login on every host.
    PERIOD = 10

    def __init__(self, names: str, python: str | None) -> None:
        self._reports = _ask(ssh.parse_hosts(names), ssh.parse_python(python))

    @property
    def has_errors(self) -> bool:
        return any(report["error"] for report in self._reports)

    def to_dict(self) -> dict[str, list[Report]]:
        return {"hosts": self._reports}

    def lines(self, lines_of: Callable[[Status], Iterator[Text]]) -> Iterator[Text]:
        """Yields a section for each host that has answered, and then a row for each other one."""
        for report in self._reports:
            if not report["error"]:
                yield Text(report["host"], "bold underline")
                yield from lines_of(_rebuild(Status, report))
                yield Text()
        for report in self._reports:
            if report["error"]:
                yield Text.assemble((report["host"], "bold"), "  ", (report["error"], "red"))


def _ask(hosts: Sequence[str], python: str) -> list[Report]:
    """Returns each host's report with the keys `host` and `error`, or only these if it failed."""
    deadline = time.monotonic() + _TIMEOUT
    with ExitStack() as stack:
        started = []
        for host in hosts:
            stdout = stack.enter_context(tempfile.TemporaryFile())
            stderr = stack.enter_context(tempfile.TemporaryFile())
            argv = ssh.python_command(host, python, ["-m", "gpusession", "status", "--json"])
            try:
                child = Child.without_terminal(argv, stdout=stdout, stderr=stderr)
            except FileNotFoundError:
                problem = f"`{argv[0]}` is not installed here."
                raise GpuSessionError(problem, fix="Install OpenSSH's client.") from None
            stack.callback(_end, child)
            started.append((host, child, stdout, stderr))

        reports = []
        for host, child, stdout, stderr in started:
            code = child.wait(max(0, deadline - time.monotonic()))
            report = _report(code, _text(stdout), _text(stderr), python)
            reports.append({"host": host, "error": None} | report | {"host": host})
        return reports


def _end(child: Child) -> None:
    child.kill()
    child.wait(1)


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def _report(code: int | None, stdout: str, stderr: str, python: str) -> Report:
    if code is None:
        return {"error": f"It did not answer within {_TIMEOUT} s."}
    if code != 0:
        return {"error": ssh.describe_failure(code, stderr, python)}
    # A login script may have printed something before it, or after it.
    start = stdout.rfind('{"gpus"')
    try:
        report: Report = json.JSONDecoder().raw_decode(stdout[max(0, start) :])[0]
        _rebuild(Status, report)
    except (ValueError, TypeError):
        return {"error": f"Its answer is not a status: {inert(stdout.strip(), 80)!r}."}
    return report


def _rebuild(kind: Any, value: Any) -> Any:
    """Undoes `Status.to_dict`. Keys that only another release knows are left out."""
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        fields = typing.get_type_hints(kind).items()
        return kind(**{name: _rebuild(hint, value[name]) for name, hint in fields if name in value})
    if typing.get_origin(kind) is tuple:
        return tuple(_rebuild(typing.get_args(kind)[0], item) for item in value)
    return inert(value, None) if isinstance(value, str) else value
