"""Tells whose memory filled the card, from the free, requested and held amounts in a log."""

import re
from collections.abc import Iterator

from .causes import ARCH, CONTENTION, DUPLICATE, OWN_CODE, OWN_MEMORY, Clue
from .phrases import SIZE, Seen

_GIB = 2**30
_CONTEXT_SIZE = _GIB  # A context with its kernels, which no allocator counts as its own.
_LARGE_SHARE = 0.25  # Of a card. A desktop and the driver's reserve stay below this.
_LARGER_CAP_FIX = (
    "The job reached its cap, which gpusession sets from `mem`: ask for a larger `mem`."
)
_BEYOND_ANY_CARD = 1024 * _GIB
_WRONG_BUILD_FIX = (
    "An extension whose kernels do not run on this card can ask for a nonsense size. Build it "
    "again, with this card's compute capability in TORCH_CUDA_ARCH_LIST."
)
_WRONG_SHAPE_FIX = (
    "Print the shapes at the failing line. Look for unintended broadcasting, a size that has "
    "overflowed, or an input that is far larger than the others."
)

_TORCH = "Tried to allocate {size}{rest}"
_TORCH_BEYOND_COUNTING = "Tried to allocate more than {size}"
# Each gives a card's total, then what was free.
_AT_START = (
    "totalMemory: {size} freeMemory: {size}",
    "Total memory: {size} ... Free memory: {size}",
)
_FREE_OF_TOTAL = "Memory usage: {n} bytes free, {n} bytes total"
_POOLS = (
    "Created device ... with {size} memory",
    "Created TensorFlow device ... with {size} memory",
)
_CARD_SIZE = "deviceMemorySize: {size}"
_REFUSED = "failed to allocate {size} ({n} bytes) from device"
_REQUESTS = (
    "ran out of memory trying to allocate {size}",
    "Out of memory while trying to allocate {size}",
)
_IN_USE = "Sum Total of in-use chunks: {size}"
_CUPY = "Out of memory allocating {rest}"
_NVIDIA_SMI = "W | {n}MiB / {n}MiB"
_LLAMA_FREE = "using device CUDA{n} .. - {size} free"
_OLLAMA = "total={size} available={size}"
PHRASES = (
    _LLAMA_FREE,
    _OLLAMA,
    _NVIDIA_SMI,
    _TORCH,
    _TORCH_BEYOND_COUNTING,
    *_AT_START,
    _FREE_OF_TOTAL,
    *_POOLS,
    _CARD_SIZE,
    _REFUSED,
    *_REQUESTS,
    _IN_USE,
    _CUPY,
)


def clues(seen: Seen) -> Iterator[Clue]:
    for asked, rest in seen.get(_TORCH, ()):
        yield from _torch_clues(_parse_size(asked), rest.partition("triedtoallocate")[0])
    for (rest,) in seen.get(_CUPY, ()):
        yield from _cupy_clues(rest)
    yield from _tensorflow_clues(seen)
    yield from _llama_clues(seen)
    for used, total in seen.get(_NVIDIA_SMI, ()):
        # Weak, since the table may have been taken while the job itself held the memory.
        if int(used) > 0.85 * int(total):
            yield Clue(CONTENTION, 66, f"nvidia-smi shows {used} of {total} MiB in use")


def impossible_size_clues(seen: Seen) -> Iterator[Clue]:
    """Yield clues if every allocation that failed was of a size that no card has."""
    by_torch = _sizes(seen, _TORCH, _TORCH_BEYOND_COUNTING)
    by_others = _sizes(seen, *_REQUESTS)
    for (rest,) in seen.get(_CUPY, ()):
        if match := re.match(SIZE, rest.replace(",", "")):
            by_others.append(_parse_size(match[0]))
    asked = min(by_torch + by_others, default=0)
    if asked < _BEYOND_ANY_CARD:
        return
    figures = f"one allocation asked for {_format_size(asked)}, which no card has"
    if by_torch:
        yield Clue(ARCH, 92, figures, _WRONG_BUILD_FIX)
    yield Clue(OWN_CODE, 91, figures, _WRONG_SHAPE_FIX)


def _torch_clues(asked: float, text: str) -> Iterator[Clue]:
    """Read PyTorch's report of a failed allocation. *text* is what follows the size *asked*."""

    def find(*forms: str) -> float:
        """Return the size that stands for "#" in the first form that matches, or zero."""
        for form in forms:
            if match := re.search(form.replace("#", f"({SIZE})"), text):
                return _parse_size(match[1])
        return 0

    total = find(";#totalcapacity", "totalcapaci?tyof#")
    if not total or not re.search("free;|free[.)]", text):
        return
    free = find(";#free", "ofwhich#isfree")
    cap = find("[;.]#allowed")
    pool = find(";#reservedintotal") or (
        find(";#alreadyallocated", "allocatedmemory#") + find(";#cached", "and#isreserved")
    )
    listed = [_parse_size(size) for size in re.findall(rf"process\d{{1,10}}has({SIZE})", text)]
    own = find("thisprocesshas#")
    if not 0 < own <= total:  # Windows prints a nonsense figure, and a container none.
        # In a container the job appears among the other processes, under its PID on the host.
        own = min(
            (n for n in listed if pool <= n <= pool + 3 * _CONTEXT_SIZE),
            default=pool + _CONTEXT_SIZE,
        )
    others = max(total - free - own, 0)
    figures = (
        f"PyTorch asked for {_format_size(asked)} "
        f"with {_format_size(free)} of {_format_size(total)} free"
    )
    if cap and pool + asked <= total and (asked <= free or pool + asked > cap):
        yield Clue(
            OWN_MEMORY, 97, f"{figures}, but only {_format_size(cap)} allowed", _LARGER_CAP_FIX
        )
        return
    figures += f", holding {_format_size(pool)} itself; others held about {_format_size(others)}"
    if len(listed) > 2:
        yield Clue(DUPLICATE, 50, f"{len(listed)} processes were on one card, as ranks may be")
    would_fit = asked <= free + others
    if would_fit and others >= min(_LARGE_SHARE * total, max(own, _GIB)):
        yield Clue(CONTENTION, 90, figures)
    else:
        yield Clue(OWN_MEMORY, 90, figures)
        if would_fit and others >= _GIB:
            yield Clue(CONTENTION, 60, figures)


def _cupy_clues(text: str) -> Iterator[Clue]:
    form = r"(\d{1,20})bytes\((?:allocatedsofar:|total)(\d{1,20})bytes(?:limitsetto:(\d{1,20}))?"
    if match := re.match(form, text.replace(",", "")):
        asked, held, cap = (int(number or 0) for number in match.groups())
        figures = f"CuPy asked for {_format_size(asked)}, holding {_format_size(held)}"
        if cap:
            yield Clue(OWN_MEMORY, 97, f"{figures} of {_format_size(cap)} allowed", _LARGER_CAP_FIX)
        elif asked + held < _GIB:
            yield Clue(CONTENTION, 75, f"{figures}: too little to fill a card")
        else:
            yield Clue(OWN_MEMORY, 70, figures)


def _tensorflow_clues(seen: Seen) -> Iterator[Clue]:
    cards = [
        (_parse_size(t), _parse_size(f)) for phrase in _AT_START for t, f in seen.get(phrase, ())
    ]
    for total, free in cards:
        figures = f"{_format_size(free)} of {_format_size(total)} was free when TensorFlow started"
        if free < 0.6 * total and total - free > _CONTEXT_SIZE:
            yield Clue(CONTENTION, 88, figures)
        elif any(phrase in seen for phrase in _REQUESTS):
            yield Clue(OWN_MEMORY, 76, figures)
    for left, whole in seen.get(_FREE_OF_TOTAL, ()):
        if int(left) < _CONTEXT_SIZE / 4:
            yield Clue(
                CONTENTION, 70, f"{_format_size(int(left))} of {_format_size(int(whole))} was free"
            )

    # The pool is sized from what is free, unless the user set a limit.
    pools = _sizes(seen, *_POOLS)
    card = min(_sizes(seen, _CARD_SIZE), default=0)
    if pools and not cards:
        figures = f"TensorFlow got a pool of {_format_size(min(pools))}"
        if min(pools) < max(_GIB, 0.4 * card):
            yield Clue(CONTENTION, 80, f"{figures}, a small part of the card")
        elif any(phrase in seen for phrase in _REQUESTS):
            yield Clue(OWN_MEMORY, 76, f"{figures}, and ran out of it")

    # The pool's size was free a moment before, so someone else took it meanwhile.
    refused = _sizes(seen, _REFUSED)
    if len(refused) >= 3 and min(refused) < 0.6 * max(refused) and not _sizes(seen, *_REQUESTS):
        most, least = _format_size(max(refused)), _format_size(min(refused))
        figures = f"the driver refused {most}, and then even {least}"
        yield Clue(CONTENTION, 74, figures)

    largest = max([*pools, card, *(total for total, _ in cards)])
    asked = max(_sizes(seen, *_REQUESTS), default=0)
    held = max(_sizes(seen, _IN_USE), default=0)
    if asked > max(largest, 8 * _GIB):
        yield Clue(OWN_MEMORY, 89, f"one allocation asked for {_format_size(asked)}")
    elif held and asked + held < _GIB / 2:
        yield Clue(CONTENTION, 77, f"TensorFlow ran out while holding only {_format_size(held)}")
    elif held > 2 * _GIB:
        yield Clue(OWN_MEMORY, 76, f"TensorFlow itself held {_format_size(held)}")


def _llama_clues(seen: Seen) -> Iterator[Clue]:
    for _, free in seen.get(_LLAMA_FREE, ()):
        if _parse_size(free) < _CONTEXT_SIZE:
            yield Clue(
                CONTENTION, 80, f"{_format_size(_parse_size(free))} was free when llama.cpp started"
            )
    for total, free in seen.get(_OLLAMA, ()):
        if _parse_size(free) < _parse_size(total) / 2 - _CONTEXT_SIZE:
            figures = f"{_format_size(_parse_size(free))} of {_format_size(_parse_size(total))}"
            yield Clue(CONTENTION, 80, f"{figures} was free when Ollama started")


def _sizes(seen: Seen, *phrases: str) -> list[float]:
    """Return the first size of each time that one of the phrases was found."""
    return [_parse_size(values[0]) for phrase in phrases for values in seen.get(phrase, ())]


def _parse_size(size: str) -> float:
    """Return the bytes in a squeezed size such as ``1.5gib``. Every unit counts as binary."""
    number = size.rstrip("bytesikmgp")
    unit = size[len(number)]
    return float(number) * (1 << 10 * "bkmgtpe".index(unit))


def _format_size(size: float) -> str:
    return f"{size / _GIB:.2f} GiB" if size >= _GIB else f"{size / 2**20:.0f} MiB"
