"""Users, processes and shared places."""

import ctypes
import os
import sys
import zlib

from . import api

assert sys.platform == "win32"

DEFAULT_LEDGER = os.path.join(os.environ.get("PROGRAMDATA") or r"C:\ProgramData", "gpusession")
PREPARED_LEDGER = DEFAULT_LEDGER  # It outlasts a restart, so one place serves for both.
HOW_TO_SHARE = "Let everyone modify it and its files: icacls FOLDER /grant *S-1-1-0:(OI)(CI)M /T"
#: The classic console prints them as text.
TERMINALS_KNOW_ESCAPES = False

#: The exit code of a process that Ctrl-C has ended.
INTERRUPTED = 0xC000013A
_LONGEST_NAME = 256


def uid() -> int:
    """Derive a number from the user's name. The ledger needs one, and Windows gives none."""
    return zlib.crc32(user().lower().encode(errors="replace"))


def user() -> str:
    name = ctypes.create_unicode_buffer(_LONGEST_NAME + 1)
    api.get_user_name(name, ctypes.byref(ctypes.c_ulong(len(name))))
    return name.value


def user_name(uid: int) -> str:
    """Name a user by number, since our `uid` cannot be turned back into a name."""
    return f"uid {uid}"


def describe(pid: str, uid: str) -> str:
    """Name a process by its PID alone, since our `uid` cannot be turned back into a name."""
    return f"pid {pid}"


def on_host() -> bool:
    """Return False. As in a container, NVML gives no memory for a process under WDDM."""
    return False


def exists(pid: int) -> bool:
    import psutil

    return psutil.pid_exists(pid)


def kill_group(leader: int) -> None:
    """Do nothing, since Windows has no process groups."""


def exit_as(code: int) -> int:
    """Return the status to exit with after a child's *code*. `sys.exit` takes only a signed one."""
    return ctypes.c_int32(code).value


def program(word: str) -> str:
    """Return the program to start for a command's first word.

    CreateProcess knows no ``.bat``, and would prefer the ``python`` beside ours to that on PATH.
    """
    import shutil

    return shutil.which(word) or word
