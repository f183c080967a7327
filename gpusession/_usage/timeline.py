"""Each GPU's holders over time, as the blocks of a stacked chart."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Literal, NamedTuple

from .totals import Totals, totals_between

if TYPE_CHECKING:
    from sqlite3 import Connection

Kind = Literal["working", "idle", "unleased", "unknown"]

_MOST_COLUMNS = 400
#: The lengths that a column may have, in seconds. No period is shorter than the first.
_STEPS = (300, 900, 1800, 3600, 2 * 3600, 4 * 3600, 6 * 3600, 12 * 3600, 86400)
#: Heights are rounded to this share of a GPU, so that neighbouring columns can make one block.
_GRAIN = 0.01


class Layer(NamedTuple):
    kind: Kind
    #: None for unknown time, and for all the users who have no colour of their own.
    user: str | None = None


class Block(NamedTuple):
    """A rectangle whose area is GPU time. Heights are shares of the GPU."""

    layer: Layer
    start: float
    end: float
    bottom: float
    top: float


def read_columns(db: Connection, since: float, until: float) -> list[Totals]:
    edges = column_edges(since, until)
    return [totals_between(db, *stretch) for stretch in itertools.pairwise(edges)]


def column_edges(since: float, until: float) -> list[float]:
    """Divide the time into columns that start with local hours or days, as the periods do."""
    least = (until - since) / _MOST_COLUMNS
    step = next((step for step in _STEPS if step >= least), math.ceil(least / 86400) * 86400)
    midnight = datetime.fromtimestamp(since).replace(hour=0, minute=0, second=0, microsecond=0)
    origin = midnight.timestamp()
    numbers = range(math.floor((since - origin) / step) + 1, math.ceil((until - origin) / step))
    return [since, *(origin + number * step for number in numbers), until]


def blocks_of(columns: Sequence[Totals], uuid: str, users: Sequence[str]) -> list[Block]:
    """Stack *users* on one GPU, and all the others as one. Free room has no block."""
    blocks: list[Block] = []
    #: Where in `blocks` the last block of each layer is.
    latest: dict[Layer, int] = {}
    order: list[str | None] = []
    for column in columns:
        heights = _heights(column, uuid, users)
        # Whoever comes later goes on top, so that a long job keeps its place.
        present = {layer.user for layer in heights if layer.kind != "unknown"}
        order = [user for user in dict.fromkeys([*order, *users, None]) if user in present]
        for block in _stack(column, heights, order):
            last = blocks[latest[block.layer]] if block.layer in latest else None
            if last and (last.end, last.bottom, last.top) == (block.start, block.bottom, block.top):
                blocks[latest[block.layer]] = last._replace(end=block.end)
            else:
                latest[block.layer] = len(blocks)
                blocks.append(block)
    return blocks


def _heights(column: Totals, uuid: str, users: Sequence[str]) -> dict[Layer, float]:
    length = column.until - column.since
    answered = sum(seconds for gpu, seconds in column.readings.items() if gpu.uuid == uuid)
    heights = defaultdict(float, {Layer("unknown"): 1 - answered / length})
    for (gpu, name), holding in column.holdings.items():
        if gpu.uuid == uuid:
            user = name if name in users else None
            heights[Layer("working", user)] += (holding.leased - holding.idle) / length
            heights[Layer("idle", user)] += holding.idle / length
            heights[Layer("unleased", user)] += holding.unleased / length
    return heights


def _stack(
    column: Totals, heights: Mapping[Layer, float], order: Sequence[str | None]
) -> Iterator[Block]:
    kinds: tuple[Kind, ...] = "working", "idle", "unleased"
    unknown = Layer("unknown")
    bounds = {unknown: (1 - heights[unknown], 1.0)}
    level = 0.0
    for layer in (Layer(kind, user) for user in order for kind in kinds):
        if heights.get(layer):
            bounds[layer] = level, level + heights[layer]
            level += heights[layer]
    for layer, (bottom, top) in bounds.items():
        if _rounded(bottom) < _rounded(top):
            yield Block(layer, column.since, column.until, _rounded(bottom), _rounded(top))


def _rounded(height: float) -> float:
    return min(1.0, round(height / _GRAIN) * _GRAIN)
