"""The timeline of the page, drawn by Matplotlib as SVG."""

import io
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import matplotlib.style
from dateutil.tz import tzlocal
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path
from rich.cells import cell_len

from .._core.text import inert
from .report import GpuUsage, Report, gpu_title
from .timeline import Block, Layer, blocks_of
from .totals import Totals

#: One for each of the users who have held most. Greys are kept for the others and for unknown time.
_COLOURS = (
    *("#1f5fbf", "#f08a00", "#1a9641", "#d7263d", "#7b3fb5", "#00b4c8"),
    *("#8c510a", "#f062b0", "#b5bd00", "#14284b", "#00695c", "#7a0c3c"),
)
OTHERS_COLOUR = "#6b6b6b"
#: In inches.
_WIDTH, _LEFT, _RIGHT = 12.0, 0.75, 0.85
_ROW, _GAP, _BELOW = 0.56, 0.09, 0.6
_NAME_POINTS = 8.5
_STYLE = {
    "svg.fonttype": "none",  # Names stay text, which the browser sets and can search.
    "text.parse_math": False,  # Dollar signs in a name are not a formula.
    "font.size": 9,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "axes.edgecolor": "#999999",
    "axes.linewidth": 0.6,
    "hatch.linewidth": 0.7,
}


def user_colours(report: Report) -> dict[str, str]:
    return dict(zip(report.holders(), _COLOURS, strict=False))


def draw(report: Report, columns: Sequence[Totals]) -> str:
    """Return an ``<svg>`` element with a row for each GPU."""
    colours = user_colours(report)
    height = len(report.gpus) * (_ROW + _GAP) + _BELOW
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser has fonts that Matplotlib lacks.
        warnings.filterwarnings("ignore", message="Glyph .* missing|Matplotlib currently does not")
        figure = Figure(figsize=(_WIDTH, height))
        for number, gpu in enumerate(report.gpus, start=1):
            bottom = height - number * (_ROW + _GAP)
            width = _WIDTH - _LEFT - _RIGHT
            axes = figure.add_axes((_LEFT / _WIDTH, bottom / height, width / _WIDTH, _ROW / height))
            blocks = blocks_of(columns, gpu.uuid, list(colours))
            _draw_frame(axes, report, gpu, has_dates=number == len(report.gpus))
            _draw_blocks(axes, blocks, colours)
            _write_names(axes, blocks, colours, width / (report.until - report.since))
        _draw_key(figure)
        svg = io.StringIO()
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(svg, format="svg", metadata=no_metadata)
    _, tag, rest = svg.getvalue().partition("<svg")
    return tag + rest


def _draw_frame(axes: Axes, report: Report, gpu: GpuUsage, *, has_dates: bool) -> None:
    zone = tzlocal()
    axes.set(xlim=(_x(report.since), _x(report.until)), ylim=(0, 1), yticks=[])
    locator = dates.AutoDateLocator(zone, minticks=5, maxticks=16)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, zone, show_offset=False))
    axes.tick_params(bottom=has_dates, labelbottom=has_dates)
    beside: dict[str, Any] = {"transform": axes.transAxes, "va": "center"}
    title = "GPU " + inert(gpu_title(gpu)).replace(" (MIG-", "\n").rstrip(")")
    axes.text(-0.008, 0.5, title, ha="right", weight="bold", **beside)
    if gpu.sampled_hours:
        idle, free = gpu.idle_gpu_hours / gpu.sampled_hours, gpu.free_gpu_hours / gpu.sampled_hours
        axes.text(1.008, 0.5, f"{idle:.0%} idle\n{free:.0%} free", **beside)


def _draw_blocks(axes: Axes, blocks: Iterable[Block], colours: Mapping[str, str]) -> None:
    """Each layer is one path, so that no seams show between its blocks."""
    outlines = defaultdict(list)
    for block in blocks:
        left, right, bottom, top = _x(block.start), _x(block.end), block.bottom, block.top
        corners = [(left, bottom), (right, bottom), (right, top), (left, top), (left, bottom)]
        outlines[block.layer].append(Path(corners, closed=True))
    for layer, paths in outlines.items():
        axes.add_artist(PathPatch(Path.make_compound_path(*paths), **_look(layer, colours)))


def _write_names(
    axes: Axes, blocks: Iterable[Block], colours: Mapping[str, str], inches_a_second: float
) -> None:
    """Write a user's name into each block that has room for it."""
    for block in blocks:
        if block.layer.user is None:
            continue
        name = inert(block.layer.user)
        points_wide = (block.end - block.start) * inches_a_second * 72
        points_high = (block.top - block.bottom) * _ROW * 72
        if points_wide > _NAME_POINTS * 0.62 * cell_len(name) and points_high > _NAME_POINTS:
            middle = _x((block.start + block.end) / 2), (block.bottom + block.top) / 2
            ink = _ink_on(_look(block.layer, colours)["facecolor"])
            axes.text(*middle, name, size=_NAME_POINTS, color=ink, ha="center", va="center")


def _draw_key(figure: Figure) -> None:
    """Say what the shades of any colour mean. The page lists the users, since it can wrap them."""
    looks = {
        "lease": _look(Layer("working"), {}),
        "idle lease": _look(Layer("idle"), {}),
        "no lease": _look(Layer("unleased"), {}),
        "free": {"facecolor": "white", "edgecolor": "#999999", "linewidth": 0.6},
        "unknown": _look(Layer("unknown"), {}),
    }
    handles = [Patch(label=label, **look) for label, look in looks.items()]
    figure.legend(handles=handles, loc="lower center", ncols=len(handles), frameon=False)


def _look(layer: Layer, colours: Mapping[str, str]) -> dict[str, Any]:
    colour = colours.get(layer.user or "", OTHERS_COLOUR)
    looks = {
        "working": {"facecolor": colour},
        "idle": {"facecolor": _paled(colour, 0.72)},
        "unleased": {"facecolor": _paled(colour, 0.85), "edgecolor": colour, "hatch": "//////"},
        "unknown": {"facecolor": "#f2f2f2", "edgecolor": "#9a9a9a", "hatch": "xxxx"},
    }
    return {**looks[layer.kind], "linewidth": 0}


def _paled(colour: str, whiteness: float) -> str:
    red, green, blue = (part + (1 - part) * whiteness for part in to_rgb(colour))
    return to_hex((red, green, blue))


def _ink_on(colour: str) -> str:
    red, green, blue = to_rgb(colour)
    return "black" if 0.3 * red + 0.59 * green + 0.11 * blue > 0.55 else "white"


def _x(moment: float) -> float:
    """Matplotlib counts days from the Unix epoch."""
    return moment / 86400
