"""Whoever a claim is made for."""

import os
import sys
import time
from types import FrameType

from .._caps.import_hook import real_module
from .._core.request import Identity, Request
from .._os.files import current_folder
from .notice import Notice


class Caller:
    """The party that a claim is for: this process itself, or in a worker its launcher."""

    def __init__(self, notice: Notice | None = None, frame: FrameType | None = None) -> None:
        self.notice = notice or Notice()
        #: The user's code that has called `acquire`.
        self.frame = frame
        self.asked_at = time.time()
        #: The place in line, in nanoseconds, of a request that this one takes over from.
        self.turn = 0
        #: The seconds for which the room must have been free before it is taken.
        self.quiet = 0.0
        #: Whether the request was accepted earlier, so that a lowered limit only makes it wait.
        self.was_accepted = False

    def is_stopped(self) -> bool:
        """Whether a grant would lie unused for now, so that others should be served first."""
        return False

    def note_house_rule(self, why: str | None) -> None:
        """Hear at each look which house rule keeps the request out, whatever other jobs do."""

    def identity(self, request: Request) -> Identity:
        """Identify the job by its program, its arguments and the function that called `acquire`."""
        folder = current_folder()
        arguments = [] if real_module("ipykernel") else sys.argv
        caller = self.frame and self.frame.f_code.co_name
        job = request.label or (folder, program_name())
        return Identity(repr(job), repr((folder, arguments, caller, request.count)))


def program_name() -> str:
    """Name the notebook, module or script that this process runs.

    Its arguments are left out, since they may be secrets.
    """
    main = vars(sys.modules["__main__"])
    if real_module("ipykernel"):
        paths = (
            main.get("__vsc_ipynb_file__"),
            main.get("__session__"),
            os.getenv("JPY_SESSION_NAME"),
        )
        return os.path.basename(str(next(filter(None, paths), "notebook")))
    module = getattr(main.get("__spec__"), "name", "").removesuffix("__main__").rstrip(".")
    if module and "loky" not in module.split("."):
        return str(module)
    # One of joblib's workers runs a module of its own, but has its parent's arguments.
    script = os.path.basename(str(sys.argv[0] if module else main.get("__file__") or ""))
    return script if script and not script.startswith(("<", "-")) else "python"
