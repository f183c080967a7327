"""The administrator's policy file. A claim imports this package only if there is such a file."""

import functools
import os
import stat
import sys
from typing import NamedTuple

from .._core.policy import Policy
from .._core.text import inert
from .parsing import Mistake, parse

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_LARGEST = 2**20


class PolicyFile(NamedTuple):
    path: str
    #: None if the file cannot be understood. `problem` then says why, as a whole message.
    policy: Policy | None
    problem: str | None = None


def load(path: str) -> PolicyFile:
    """Reads the file, unless it is as it was the last time."""
    try:
        found = os.stat(path)
    except OSError as error:
        return _ignored(path, f"It cannot be read: {error.strerror}.")
    if not stat.S_ISREG(found.st_mode):
        return _ignored(path, "It is not a file.")
    if found.st_size > _LARGEST:
        return _ignored(path, "It is larger than 1 MiB.")
    return _read(path, (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))


@functools.lru_cache(maxsize=1)
def _read(path: str, version: object) -> PolicyFile:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return PolicyFile(path, parse(tomllib.loads(file.read())))
    except OSError as error:
        return _ignored(path, f"It cannot be read: {error.strerror}.")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        return _ignored(path, f"Line {line} is not UTF-8 text. Save the file as UTF-8.")
    except (tomllib.TOMLDecodeError, Mistake) as error:
        return _ignored(path, f"{str(error).rstrip('.')}.")
    except RecursionError:
        return _ignored(path, "Its brackets are nested too deeply.")


def _ignored(path: str, why: str) -> PolicyFile:
    return PolicyFile(path, None, inert(f"The house rules in {path} are ignored. {why}", None))
