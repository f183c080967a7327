"""Starting a small process of our own, which answers on a socket and is outside the job."""

import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from .descriptors import Descriptor

_MAIN = """
import sys
sys.path += sys.argv[1:]
from gpusession.{} import main
main()
"""


def start(
    module: str, *, path: Iterable[str] = (), env: Mapping[str, str] | None = None
) -> tuple[Descriptor, subprocess.Popen[bytes]]:
    """Run the `main` of *module*, with the other end of the socket as its stdin and stdout.

    It can import the standard library, gpusession, and what is on *path*.
    """
    home = str(Path(__file__).absolute().parents[2])
    ours, theirs = socket.socketpair()
    with theirs:
        for end in (ours, theirs):
            end.setblocking(True)  # Whatever default time-out the program has set.
        channel = Descriptor(int, ours.detach())
        try:
            return channel, subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _MAIN.format(module), home, *path],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                env=env,
                cwd="/",
                start_new_session=True,  # Ctrl-C, and Jupyter's interrupt, go to a whole group.
            )
        except BaseException:
            channel.close()
            raise
