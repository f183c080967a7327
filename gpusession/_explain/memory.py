"""Whose memory filled the card: free against requested against the process's own."""

import re
from collections.abc import Iterator

from .causes import CONTENTION, DUPLICATE, OWN_MEMORY, Clue
from .phrases import SIZE, Seen

_GIB = 2**30
_CONTEXT = _GIB  # A context with its kernels, which no allocator counts as its own.
_MUCH = 0.25  # Of a card. A desktop and the driver's reserve stay below this.
_LARGER_CAP = "The job reached its cap, which gpusession sets from `mem`: ask for a larger `mem`."

_TORCH = "Tried to allocate {size}{rest}"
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
        yield from _torch(_bytes(asked), rest.partition("triedtoallocate")[0])
    for (rest,) in seen.get(_CUPY, ()):
        yield from _cupy(rest)
    yield from _tensorflow(seen)
    yield from _llama(seen)
    for used, total in seen.get(_NVIDIA_SMI, ()):
        # Weak, since the table may have been taken while the job itself held the memory.
        if int(used) > 0.85 * int(total):
            yield Clue(CONTENTION, 66, f"nvidia-smi shows {used} of {total} MiB in use")


def _torch(asked: float, text: str) -> Iterator[Clue]:
    def find(*forms: str) -> float:
        for form in forms:
            if match := re.search(form.replace("#", f"({SIZE})"), text):
                return _bytes(match[1])
        return 0

    total = find(";#totalcapacity", "totalcapaci?tyof#")
    if not total or not re.search("free;|free[.)]", text):
        return
    free, cap = find(";#free", "ofwhich#isfree"), find("[;.]#allowed")
    pool = find(";#reservedintotal") or (
        find(";#alreadyallocated", "allocatedmemory#") + find(";#cached", "and#isreserved")
    )
    listed = [_bytes(size) for size in re.findall(rf"process\d{{1,10}}has({SIZE})", text)]
    own = find("thisprocesshas#")
    if not 0 < own <= total:  # Windows prints a nonsense figure, and a container none.
        # In a container the job appears among the other processes, under its PID on the host.
        own = min((n for n in listed if pool <= n <= pool + 3 * _CONTEXT), default=pool + _CONTEXT)
    others = max(total - free - own, 0)
    figures = f"PyTorch asked for {_show(asked)} with {_show(free)} of {_show(total)} free"
    if cap and pool + asked <= total and (asked <= free or pool + asked > cap):
        yield Clue(OWN_MEMORY, 97, f"{figures}, but only {_show(cap)} allowed", _LARGER_CAP)
        return
    figures += f", holding {_show(pool)} itself; others held about {_show(others)}"
    if len(listed) > 2:
        yield Clue(DUPLICATE, 50, f"{len(listed)} processes were on one card, as ranks may be")
    would_fit = asked <= free + others
    if would_fit and others >= min(_MUCH * total, max(own, _GIB)):
        yield Clue(CONTENTION, 90, figures)
    else:
        yield Clue(OWN_MEMORY, 90, figures)
        if would_fit and others >= _GIB:
            yield Clue(CONTENTION, 60, figures)


def _cupy(text: str) -> Iterator[Clue]:
    form = r"(\d{1,20})bytes\((?:allocatedsofar:|total)(\d{1,20})bytes(?:limitsetto:(\d{1,20}))?"
    if match := re.match(form, text.replace(",", "")):
        asked, held, cap = (int(number or 0) for number in match.groups())
        figures = f"CuPy asked for {_show(asked)}, holding {_show(held)}"
        if cap:
            yield Clue(OWN_MEMORY, 97, f"{figures} of {_show(cap)} allowed", _LARGER_CAP)
        elif asked + held < _GIB:
            yield Clue(CONTENTION, 75, f"{figures}: too little to fill a card")
        else:
            yield Clue(OWN_MEMORY, 70, figures)


def _tensorflow(seen: Seen) -> Iterator[Clue]:
    def sizes(*phrases: str) -> list[float]:
        return [_bytes(values[0]) for phrase in phrases for values in seen.get(phrase, ())]

    cards = [(_bytes(t), _bytes(f)) for phrase in _AT_START for t, f in seen.get(phrase, ())]
    for total, free in cards:
        figures = f"{_show(free)} of {_show(total)} was free when TensorFlow started"
        if free < 0.6 * total and total - free > _CONTEXT:
            yield Clue(CONTENTION, 88, figures)
        elif any(phrase in seen for phrase in _REQUESTS):
            yield Clue(OWN_MEMORY, 76, figures)
    for left, whole in seen.get(_FREE_OF_TOTAL, ()):
        if int(left) < _CONTEXT / 4:
            yield Clue(CONTENTION, 70, f"{_show(int(left))} of {_show(int(whole))} was free")

    # The pool is sized from what is free, unless the user set a limit.
    pools, card = sizes(*_POOLS), min(sizes(_CARD_SIZE), default=0)
    if pools and not cards:
        figures = f"TensorFlow got a pool of {_show(min(pools))}"
        if min(pools) < max(_GIB, 0.4 * card):
            yield Clue(CONTENTION, 80, f"{figures}, a small part of the card")
        elif any(phrase in seen for phrase in _REQUESTS):
            yield Clue(OWN_MEMORY, 76, f"{figures}, and ran out of it")

    # The pool's size was free a moment before, so someone else took it meanwhile.
    refused = sizes(_REFUSED)
    if len(refused) >= 3 and min(refused) < 0.6 * max(refused) and not sizes(*_REQUESTS):
        figures = f"the driver refused {_show(max(refused))}, and then even {_show(min(refused))}"
        yield Clue(CONTENTION, 74, figures)

    largest = max([*pools, card, *(total for total, _ in cards)])
    asked, held = max(sizes(*_REQUESTS), default=0), max(sizes(_IN_USE), default=0)
    if asked > max(largest, 8 * _GIB):
        yield Clue(OWN_MEMORY, 89, f"one allocation asked for {_show(asked)}")
    elif held and asked + held < _GIB / 2:
        yield Clue(CONTENTION, 77, f"TensorFlow ran out while holding only {_show(held)}")
    elif held > 2 * _GIB:
        yield Clue(OWN_MEMORY, 76, f"TensorFlow itself held {_show(held)}")


def _llama(seen: Seen) -> Iterator[Clue]:
    for _, free in seen.get(_LLAMA_FREE, ()):
        if _bytes(free) < _CONTEXT:
            yield Clue(CONTENTION, 80, f"{_show(_bytes(free))} was free when llama.cpp started")
    for total, free in seen.get(_OLLAMA, ()):
        if _bytes(free) < _bytes(total) / 2 - _CONTEXT:
            figures = f"{_show(_bytes(free))} of {_show(_bytes(total))}"
            yield Clue(CONTENTION, 80, f"{figures} was free when Ollama started")


def _bytes(size: str) -> float:
    number = size.rstrip("bytesikmgp")
    return float(number) * (1 << 10 * "bkmgtpe".index(size[len(number)]))


def _show(size: float) -> str:
    return f"{size / _GIB:.2f} GiB" if size >= _GIB else f"{size / 2**20:.0f} MiB"
