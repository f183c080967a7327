"""Where the ledger is."""

import functools
import os
import re

from .._caps import console
from .._os.files import Location
from .._os.native import system
from ..errors import InvalidRequestError

FOLDER_VARIABLE = "GPUSESSION_DIR"
_PREPARED, _DEFAULT = system.PREPARED_LEDGER, system.DEFAULT_LEDGER


def locate() -> Location:
    """Find the ledger: where the variable says, or an administrator's folder, or the default."""
    chosen = os.environ.get(FOLDER_VARIABLE)
    if not chosen:
        prepared = _PREPARED != _DEFAULT and os.path.exists(_PREPARED)
        return Location(os.path.realpath(_PREPARED) if prepared else _DEFAULT)
    if not os.path.isabs(chosen):
        raise InvalidRequestError(
            f"{FOLDER_VARIABLE}={chosen!r} is not an absolute path.",
            fix=f"Every user and job must reach the same folder: give one such as {_PREPARED}.",
        )
    # Whoever sets the variable may mean a link. One at the default path, anyone could have put.
    return Location(_DEFAULT if os.path.normpath(chosen) == _DEFAULT else os.path.realpath(chosen))


def in_container() -> bool:
    return os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv")


def private_owner(location: Location) -> str | None:
    """Name what the default folder is private to, such as a container, if that can be told."""
    if os.environ.get(FOLDER_VARIABLE):
        return None
    try:
        with open("/proc/self/mountinfo", errors="replace") as file:
            return private_to(location.path, file.read(), in_container=in_container())
    except OSError:
        return None


@functools.cache
def warn_if_private(location: Location) -> None:
    owner = private_owner(location)
    if owner:
        console.warn(
            f"The ledger {location.path} is private to {owner}, so jobs outside it do not see "
            f"these leases. Mount or name a shared folder; setting {FOLDER_VARIABLE} ends this "
            "warning."
        )


def private_to(path: str, mountinfo: str, *, in_container: bool) -> str | None:
    """Name what *path* is private to, judging by the mount that it lies on."""
    source, mounted_at, kind = "/", "", ""
    for line in mountinfo.splitlines():
        fields = line.split()
        point = fields[4].rstrip("/")
        if f"{path}/".startswith(f"{point}/") and len(point) >= len(mounted_at):
            source, mounted_at, kind = fields[3], point, fields[fields.index("-") + 1]
    if "/systemd-private-" in source:
        return "this service (systemd's PrivateTmp)"
    if re.search(r"/(\d+)/\.\1(/|$)|/slurm[^/]*/", source):
        return "this Slurm job"
    if (
        in_container
        and source == "/"
        and mounted_at != path
        and (not mounted_at or kind == "tmpfs")
    ):
        return "this container"
    return None
