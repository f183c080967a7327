"""Users, processes and shared places."""

import os
import signal
import sys
from contextlib import suppress

assert sys.platform != "win32"

#: The ledger if an administrator has made it, and otherwise.
PREPARED_LEDGER = "/run/gpusession"
DEFAULT_LEDGER = "/tmp/gpusession"  # Not TMPDIR, which differs by user and by job.
HOW_TO_SHARE = "Give it mode 0777 and its file `lock` 0666, in a folder that all can enter"
TERMINALS_KNOW_ESCAPES = True
#: The exit code of a process that Ctrl-C has ended.
INTERRUPTED = -signal.SIGINT

_HOST_NAMESPACE = 0xEFFFFFFC  # The kernel gives the first PID namespace this fixed inode.


def uid() -> int:
    return os.getuid()


def user() -> str:
    return user_name(uid())


def describe(pid: str, uid: str) -> str:
    """Name a process, from what it wrote about itself."""
    with suppress(ValueError):
        return f"pid {pid} of {user_name(int(uid))}"
    return f"pid {pid} of uid {uid}"


def on_host() -> bool:
    """Whether our PIDs are the ones that NVML reports."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino == _HOST_NAMESPACE
    except OSError:
        return sys.platform != "linux"


def exists(pid: int) -> bool:
    try:
        os.getpgid(pid)  # Unlike /proc, this also answers for other users under hidepid.
    except (OSError, OverflowError) as error:
        return isinstance(error, PermissionError)
    return pid != 0


def kill_group(leader: int) -> None:
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def exit_as(code: int) -> int:
    """Return the status to exit with after a child's *code*. For a signal, die of it instead.

    A shell stops a loop only for that, not for 130.
    """
    if code >= 0:
        return code
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if -code != signal.SIGKILL:
        signal.signal(-code, signal.SIG_DFL)
    os.kill(os.getpid(), -code)
    return 128 - code


def program(word: str) -> str:
    """Return the program to start for a command's first word. `exec` searches as a shell does."""
    return word


def user_name(uid: int) -> str:
    import pwd

    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):  # Containers often run as a number that has no name.
        return f"uid {uid}"
