"""Whether systemd ends a user's processes when they log out, by the rules of logind.conf(5)."""

import configparser
import getpass
import os
from pathlib import Path

#: A file in an earlier folder hides one of the same name in a later folder.
_FOLDERS = ("etc/systemd", "run/systemd", "usr/local/lib/systemd", "usr/lib/systemd")


def ends_us_at_logout() -> bool:
    """Return whether this process is in a login session that systemd is set to clear."""
    if not os.environ.get("XDG_SESSION_ID"):
        return False
    try:
        is_in_session = "/session-" in Path("/proc/self/cgroup").read_text()
        return is_in_session and kills_processes_of(getpass.getuser())
    except (configparser.Error, KeyError, OSError, ValueError):  # It decides only on a warning.
        return False


def kills_processes_of(user: str, root: Path = Path("/")) -> bool:
    settings = configparser.ConfigParser(strict=False, interpolation=None)
    settings.read(_files(root))
    if user in settings.get("Login", "KillExcludeUsers", fallback="root").split():
        return False
    if only := settings.get("Login", "KillOnlyUsers", fallback="").split():
        return user in only
    return settings.getboolean("Login", "KillUserProcesses", fallback=False)


def _files(root: Path) -> list[Path]:
    """Return the main file and then the drop-ins by name. A later file overrides an earlier one."""
    main: list[Path] = []
    drop_ins: dict[str, Path] = {}
    for folder in (root / name for name in _FOLDERS):
        if not main and (folder / "logind.conf").exists():
            main = [folder / "logind.conf"]
        for path in folder.glob("logind.conf.d/*.conf"):
            drop_ins.setdefault(path.name, path)
    return main + [drop_ins[name] for name in sorted(drop_ins)]
