"""The calls of ``acquire`` and the ``with`` blocks that share one session, and what each needs."""

import dis
import enum
import functools
import math
import threading
import time
from types import CodeType, FrameType
from typing import NamedTuple

from .._core.request import Request
from .._core.sizes import Size

#: Seconds after which a call that no `with` has taken up counts as a plain one.
_UNDECIDED = 1.0
_ENTERS = ("SETUP_WITH", "BEFORE_WITH")
#: Python 3.14 begins a `with` by copying its object.
_HANDS_ON = (*_ENTERS, "COPY", "RETURN_VALUE", "YIELD_VALUE")
_DROPS = ("POP_TOP", "PRINT_EXPR", "CALL_INTRINSIC_1", "LOAD_ATTR", "LOAD_METHOD")
_STORES = ("STORE_NAME", "STORE_GLOBAL", "STORE_FAST", "STORE_DEREF")


class Use(enum.Enum):
    """What the caller does with the session that it is given."""

    PLAIN = enum.auto()
    BLOCK = enum.auto()
    UNKNOWN = enum.auto()


class Hold(NamedTuple):
    """A block, or a call that a block may yet take up."""

    thread: threading.Thread
    size: Size
    #: The request as it was before the call, if the call changed its label or its split.
    before: Request | None = None
    #: When a call stops waiting for its block.
    expires: float = math.inf
    #: The id of the frame that has entered a block.
    frame: int = 0


class Nesting:
    """Threads change it without the process's lock, so each change is one step of a list."""

    def __init__(self) -> None:
        #: What the latest plain call or resize asked for.
        self._base: Size | None = None
        self._blocks: list[Hold] = []
        self._calls: dict[threading.Thread, Hold] = {}
        #: A thread for each call outside a block that no block has taken up.
        self._plain: list[threading.Thread] = []

    @property
    def is_over(self) -> bool:
        return not self._plain and not self._blocks

    def other_threads(self) -> set[threading.Thread]:
        holders = {*self._plain, *(block.thread for block in list(self._blocks))}
        return {thread for thread in holders if thread.is_alive()} - {threading.current_thread()}

    def called(self, size: Size, use: Use, before: Request | None = None) -> None:
        """*size* is what the call asked for, or else the session's present size."""
        thread = threading.current_thread()
        if earlier := self._calls.pop(thread, None):
            self.fix(earlier.size, thread)
        if use is Use.PLAIN:
            self.fix(size, thread)
        else:
            expires = math.inf if use is Use.BLOCK else time.monotonic() + _UNDECIDED
            self._calls[thread] = Hold(thread, size, before, expires)
        if not self._inside(thread):
            self._plain.append(thread)

    def fix(self, size: Size, thread: threading.Thread | None = None) -> None:
        """From now on the session has this size, also in the blocks of *thread*, or of all."""
        self._base = size
        if thread is None:
            self._calls.clear()
        for block in list(self._blocks):
            if thread in (None, block.thread):
                self._blocks.append(block._replace(size=size))
                self._blocks.remove(block)

    def enter(self, size: Size, frame: FrameType) -> None:
        """*size* is the session's present size, which a block that made no call keeps."""
        thread = threading.current_thread()
        outermost = not self._inside(thread)
        self._blocks.append(self._calls.get(thread, Hold(thread, size))._replace(frame=id(frame)))
        self._calls.pop(thread, None)
        if outermost and self._plain:
            self._plain.remove(thread if thread in self._plain else self._plain[-1])

    def leave(self, frame: FrameType) -> Hold | None:
        # Coroutines and generators of one thread do not leave in the order in which they entered.
        thread, blocks = threading.current_thread(), list(self._blocks)
        blocks.sort(key=lambda block: (block.frame == id(frame), block.thread is thread))
        if not blocks:
            return None
        self._blocks.remove(blocks[-1])
        return blocks[-1]

    def needs(self) -> list[Size]:
        for call in list(self._calls.values()):
            if time.monotonic() > call.expires:
                self._calls.pop(call.thread, None)
                self.fix(call.size, call.thread)
        holds = [*self._calls.values(), *self._blocks]
        return [hold.size for hold in holds] + ([self._base] if self._base else [])

    def _inside(self, thread: threading.Thread) -> bool:
        return any(block.thread is thread for block in list(self._blocks))


def use_at(frame: FrameType | None) -> Use:
    """A plain call with a smaller size shrinks the lease at once, and a block must not, even for a
    moment. ``__enter__`` comes too late to tell them apart, so the caller's next steps are read.
    """
    while frame and (use := _use_after(frame.f_code, frame.f_lasti)) is None:
        frame = frame.f_back
    return use if frame and use else Use.PLAIN


@functools.lru_cache(maxsize=256)
def _use_after(code: CodeType, offset: int) -> Use | None:
    """None if the session is returned at once, so that the next caller decides."""
    later = (step for step in dis.get_instructions(code) if step.offset > offset)
    first, *rest = (step for step in later if step.opname != "EXTENDED_ARG")
    if first.opname == "RETURN_VALUE":
        return Use.PLAIN if code.co_name == "<module>" else None
    if first.opname in _ENTERS:
        return Use.BLOCK
    if first.opname in _STORES:
        for before, load, after in zip([first, *rest], rest, rest[1:], strict=False):
            by_hand = before.argval == "enter_context" or after.argval == "__enter__"
            handed_on = by_hand or after.opname in _HANDS_ON
            if load.argval == first.argval and handed_on:
                return Use.UNKNOWN
        return Use.PLAIN
    return Use.PLAIN if first.opname in _DROPS and first.argval != "__enter__" else Use.UNKNOWN
