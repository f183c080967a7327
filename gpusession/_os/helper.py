"""The one way in which we start a process of our own. docs/architecture.md lists them all.

A helper is a new Python that calls the function `serve` of one of our modules, with its arguments
as text. It leads a session of its own, since Ctrl-C and Jupyter's interrupt go to a whole group.
"""

import os
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .channel import Channel

# The empty entry of `sys.path` is dropped, since a file in the job's folder could hide a module.
_PROGRAM = """
import os, sys
sys.path[:] = [*filter(None, sys.path), *sys.argv[1].split(os.pathsep)]
from gpusession.{module} import serve
serve(*sys.argv[2:])
"""
_LEAVE_THE_PARENT = """
import os
if os.fork():
    os._exit(0)
"""


class Helper(NamedTuple):
    process: subprocess.Popen[bytes]
    channel: Channel


def start(
    module: str,
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | None = "/",
    fds: Sequence[int] = (),
    only_path: Iterable[str] | None = None,
) -> Helper:
    """Starts a child whose `serve` gets the descriptor of its end of a channel, and then *fds*.

    With *only_path*, it can import nothing but the standard library, gpusession and what is there.
    """
    channel, theirs = Channel.pair()
    with theirs:
        passed = [theirs.fileno(), *fds]
        try:
            process = _popen(_PROGRAM, module, passed, only_path, env=env, cwd=cwd, pass_fds=passed)
        except BaseException:
            channel.close()
            raise
    return Helper(process, channel)


def start_detached(
    module: str,
    arguments: Sequence[object],
    *,
    env: Mapping[str, str],
    fds: Sequence[int] = (),
    output: int = subprocess.DEVNULL,
    only_path: Iterable[str] | None = None,
) -> None:
    """Starts a helper that outlives this process. It has no channel, and is no descendant of ours.

    As a descendant it would be ended or parked along with a job that had started it.
    """
    program = _LEAVE_THE_PARENT + _PROGRAM
    streams = {"stdout": output, "stderr": output}
    _popen(program, module, arguments, only_path, env=env, cwd="/", pass_fds=fds, **streams).wait()


def _popen(
    program: str,
    module: str,
    arguments: Sequence[object],
    only_path: Iterable[str] | None,
    **options: Any,
) -> subprocess.Popen[bytes]:
    home = str(Path(__file__).absolute().parents[2])
    flags = [] if only_path is None else ["-I", "-S"]
    path = os.pathsep.join([home, *(only_path or ())])
    argv = [sys.executable, *flags, "-c", program.format(module=module), path, *map(str, arguments)]
    return subprocess.Popen(argv, stdin=subprocess.DEVNULL, start_new_session=True, **options)
