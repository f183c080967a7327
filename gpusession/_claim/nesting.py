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
_HANDS_ON = (*_ENTERS, "COPY", "YIELD_VALUE")
_DROPS = ("POP_TOP", "PRINT_EXPR", "CALL_INTRINSIC_1", "LOAD_ATTR", "LOAD_METHOD")


class Use(enum.Enum):
    """What the caller does with the session that it is given."""

    PLAIN = enum.auto()
    BLOCK = enum.auto()
    UNKNOWN = enum.auto()


class Hold(NamedTuple):
    """A block, or a call that a block may yet take up."""

    thread: threading.Thread
    size: Size | None
    #: The request as it was before the call, if the call changed it.
    before: Request | None = None
    #: When a call stops waiting for its block.
    expires: float = math.inf
    #: The id of the frame that has made the call, or entered the block.
    frame: int = 0


class Nesting:
    """Tracks the calls and blocks that hold a session.

    Threads change it without the process's lock, so each change is one step of a list.
    """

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

    @property
    def ends_with_a_block(self) -> bool:
        """Whether ``with`` blocks alone hold the session, so that the last one will end it."""
        return not self._plain

    def other_threads(self) -> set[threading.Thread]:
        holders = {*self._plain, *(block.thread for block in list(self._blocks))}
        return {thread for thread in holders if thread.is_alive()} - {threading.current_thread()}

    def called(
        self, size: Size | None, use: Use, frame: int = 0, before: Request | None = None
    ) -> None:
        thread = threading.current_thread()
        # One that was meant for a block has been cut off from it by Ctrl-C, and counts for nothing.
        if (earlier := self._calls.pop(thread, None)) and earlier.expires < math.inf:
            self._make_plain(earlier)
        expires = math.inf if use is Use.BLOCK else time.monotonic() + _UNDECIDED
        call = Hold(thread, size, before, expires, frame)
        if use is Use.PLAIN:
            self._make_plain(call)
        else:
            self._calls[thread] = call
        if not self._inside(thread):
            self._plain.append(thread)

    def resized(self, size: Size) -> None:
        self._base = size
        self._calls.clear()
        self._resize_blocks(size, list(self._blocks))

    def enter(self, size: Size, frame: FrameType) -> None:
        """Open a block. One that asked for no size keeps the session's present *size*."""
        thread = threading.current_thread()
        outermost = not self._inside(thread)
        call = self._calls.get(thread, Hold(thread, size))
        self._blocks.append(call._replace(size=call.size or size, frame=id(frame)))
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
                self._make_plain(call)
        holds = [*self._calls.values(), *self._blocks]
        return [hold.size for hold in holds if hold.size] + ([self._base] if self._base else [])

    def _make_plain(self, call: Hold) -> None:
        """Count a call as plain. It shrinks the blocks of its own frame, but no others."""
        if call.size:
            self._base = call.size
            self._resize_blocks(call.size, [b for b in list(self._blocks) if b.frame == call.frame])

    def _resize_blocks(self, size: Size, blocks: list[Hold]) -> None:
        for block in blocks:
            self._blocks.append(block._replace(size=size))
            self._blocks.remove(block)

    def _inside(self, thread: threading.Thread) -> bool:
        return any(block.thread is thread for block in list(self._blocks))


def use_at(frame: FrameType | None) -> Use:
    """Tell from the caller's next instructions whether it will use the session in a ``with``.

    A plain call with a smaller size shrinks the lease at once, and a block must not, even for a
    moment. ``__enter__`` comes too late to tell them apart.
    """
    while frame and (use := _use_after(frame.f_code, frame.f_lasti)) is None:
        frame = frame.f_back
    return use if frame and use else Use.PLAIN


@functools.lru_cache(maxsize=256)
def _use_after(code: CodeType, offset: int) -> Use | None:
    """Read one frame's use. Return None if it returns the session, so that its caller decides."""
    later = (step for step in dis.get_instructions(code) if step.offset > offset)
    first, *rest = (step for step in later if step.opname != "EXTENDED_ARG")
    if first.opname == "RETURN_VALUE":
        return Use.PLAIN if code.co_name == "<module>" else None
    if first.opname in _ENTERS:
        return Use.BLOCK
    if first.opname.startswith("LOAD_") and rest[0].opname == "STORE_ATTR":
        return Use.UNKNOWN if code.co_name == "__enter__" else Use.PLAIN
    if first.opname.startswith("STORE_"):
        # Python 3.13 joins a store and the next load into one step, which has both names.
        name = first.argval[0] if isinstance(first.argval, tuple) else first.argval
        for before, load, after in zip([first, first, *rest], [first, *rest], rest, strict=False):
            loaded = load.argval[-1:] if isinstance(load.argval, tuple) else (load.argval,)
            if "LOAD_" in load.opname and loaded == (name,):
                by_hand = before.argval == "enter_context" or after.argval == "__enter__"
                if by_hand or after.opname in _HANDS_ON:
                    return Use.UNKNOWN
                if after.opname == "RETURN_VALUE" and code.co_name != "<module>":
                    return None
        return Use.PLAIN
    return Use.PLAIN if first.opname in _DROPS and first.argval != "__enter__" else Use.UNKNOWN
