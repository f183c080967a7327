"""Loads the adapters into a child once it begins to import a framework. Python 3.7 and later.

They are loaded by path and under another name, so that they need no installation and do not clash
with a gpusession of another release.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_ALIAS = "_gpusession_inherited"


class _ImportWatcher:
    """Most children never import a framework, and pay for no more than this."""

    def __init__(self) -> None:
        files = os.listdir(os.path.join(_PACKAGE, "_caps", "frameworks"))
        self.frameworks = {file[:-3] for file in files if file.endswith(".py")}
        self.caps: Any = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in self.frameworks:
            return None
        self.frameworks.clear()
        package = sys.modules[_ALIAS] = type(sys)(_ALIAS)
        package.__path__ = [_PACKAGE]
        module = __import__(f"{_ALIAS}._caps.caps", fromlist=["Caps"])
        self.caps = module.Caps()
        self.caps.enforce(module.Plan.inherited())
        # This import has already passed the place where the hook now stands.
        return self.caps.hook.find_spec(name, path, target)


def stand_down() -> None:
    """Called, by any release, when this child gets a session and caps of its own."""
    _watcher.frameworks.clear()
    if _watcher.caps is not None:
        _watcher.caps.enforce(None)


if os.environ.get("GPUSESSION_JOB"):
    __import__("_gpusession_tracing").allow_here_and_in_forks()
    _is_auto = '"measure": true' in os.environ["GPUSESSION_CAP"]
    _reports = __import__("_gpusession_reports")
    _reports.at_exit(_reports.ErrorReporter(reads_stderr=_is_auto).report, in_forks=_is_auto)
_watcher = _ImportWatcher()
sys.meta_path.insert(0, _watcher)
