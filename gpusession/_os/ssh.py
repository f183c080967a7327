"""Running Python on another server, through the user's own OpenSSH."""

import re
import shlex
import sys
from collections.abc import Iterable, Sequence

from .._core.text import inert
from ..errors import InvalidRequestError

#: This name stands for the present machine, which is reached without ssh.
LOCAL = "localhost"
#: ssh can put a name into the shell command of a `ProxyCommand`, so only plain ones are taken.
_HOST = re.compile(r"([\w][\w.-]*@)?[\w:][\w.:-]*", re.ASCII)
_SETTINGS = (
    "BatchMode=yes",  # Nobody is there to answer a prompt.
    "ConnectTimeout=5",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=3",
    # What the user has set up for logging in by hand must not apply here.
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
    "RequestTTY=no",
    # A shared connection that exists is used. A new one would take others with it when we end it.
    "ControlMaster=no",
)
_SSH_FAILED, _NOT_EXECUTABLE, _NOT_FOUND = 255, 126, 127


def parse_hosts(hosts: object) -> list[str]:
    """Checks a list of names, or text with commas between them, and returns each name once."""
    fix = "Give names as for ssh, such as gpu1 or me@gpu2. A port belongs in ~/.ssh/config."
    if isinstance(hosts, str):
        hosts = [name.strip() for name in hosts.split(",")]
    if not isinstance(hosts, Iterable):
        raise InvalidRequestError(f"{hosts!r} is not a list of hosts.", fix=fix)
    names = list(hosts)
    if not names:
        raise InvalidRequestError("No host was given.", fix=fix)
    for name in names:
        if not isinstance(name, str) or not _HOST.fullmatch(name):
            raise InvalidRequestError(f"{name!r} is not the name of a host.", fix=fix)
    return list(dict.fromkeys(names))


def parse_python(python: object) -> str:
    """Checks the path of the hosts' Python. By default it is the same as that of this one."""
    if python is None:
        return sys.executable
    path = str(python)
    if not (path.startswith(("/", "~/")) and path.isprintable()):
        raise InvalidRequestError(
            f"{path!r} is not the path of a Python.", fix="Give one that starts with / or ~/."
        )
    return path


def python_command(host: str, python: str, arguments: Sequence[str]) -> list[str]:
    """Returns the command that runs *python* on *host*. No word of it is read as shell syntax."""
    program = f"~/{shlex.quote(python[2:])}" if python.startswith("~/") else shlex.quote(python)
    line = f"exec {program} {shlex.join(arguments)}"
    if host == LOCAL:
        return ["/bin/sh", "-c", line]
    return ["ssh", *(f"-o{setting}" for setting in _SETTINGS), "--", host, line]


def describe_failure(code: int | None, stderr: str, python: str) -> str:
    """Says in whole sentences why a `python_command` has failed."""
    lines = [line.strip() for line in stderr.splitlines() if line.strip()]
    last = inert(lines[-1], 400).removeprefix("gpusession: ").rstrip(".") if lines else ""
    if code == _SSH_FAILED:
        if "Permission denied (" in last:
            return f"It asks for a password, or refuses your key: {last}. Try `ssh-copy-id`."
        if "Host key verification failed" in last:
            return "Its host key is new or has changed. Log in once with `ssh` to check it."
        # Where a proxy has failed, ssh's own last lines say only that the connection was closed.
        telling = [line.rstrip(".") for line in lines if not line.startswith("kex_exchange")]
        cause = inert("; ".join(telling[-2:]), 400) or "the connection was closed"
        return f"ssh has failed: {cause}."
    if code in (_NOT_EXECUTABLE, _NOT_FOUND):
        return f"{python} cannot be run there. Give the path of its Python."
    if missing := re.search(r"No module named '?([\w.]+)", last):
        if missing[1].startswith("gpusession."):
            return f"{python} has another version of gpusession there."
        return f"{python} lacks the package {missing[1]} there."
    if code is not None and code < 0:
        return f"The connection's process was killed by signal {-code}."
    return f"{last}." if last else f"Its Python exited with code {code}, and said nothing."
