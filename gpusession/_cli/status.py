"""``gpusession status``."""

import argparse
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from .._core.durations import show_duration
from .._status import (
    GpuStatus,
    LeaseStatus,
    Status,
    amount,
    backlog,
    remarks,
    rules,
    warnings,
)
from .._status.reading import status
from ..errors import InvalidRequestError
from .status_hosts import Hosts

_BAR = 30
_INDENT = " " * 10
_USER_WIDTH, _LABEL_WIDTH = 10, 22


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    parser.add_argument("--watch", action="store_true", help="update every second, until Ctrl-C")
    parser.add_argument("--hosts", help="ask these servers through ssh, such as gpu1,gpu2")
    parser.add_argument("--python", metavar="PATH", help="their Python; default: the same as here")


def execute(options: argparse.Namespace) -> int:
    if options.python is not None and options.hosts is None:
        raise InvalidRequestError("--python is for other servers.", fix="Name them with --hosts.")
    plain = bool(os.environ.get("NO_COLOR"))  # rich would still send bold and dim.
    console = Console(highlight=False, color_system=None if plain else "auto")
    if not options.watch:
        view = _look(options)
        _print(console, view, as_json=options.json)
        return int(isinstance(view, Hosts) and view.has_errors)
    period = 1 if options.hosts is None else Hosts.PERIOD
    with suppress(KeyboardInterrupt):
        if console.is_terminal and not options.json:
            with Live(console=console, auto_refresh=False, screen=True) as live:
                while True:
                    live.update(_page(console, _look(options)), refresh=True)
                    time.sleep(period)
        while True:
            _print(console, _look(options), as_json=options.json)
            time.sleep(period)
    return 0


def _look(options: argparse.Namespace) -> Status | Hosts:
    return status() if options.hosts is None else Hosts(options.hosts, options.python)


def _print(console: Console, view: Status | Hosts, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(view.to_dict()), flush=True)
    else:
        console.print(_page(console, view))


def _page(console: Console, view: Status | Hosts) -> Group:
    lines_of = partial(_lines, marks="█▒·" if console.encoding.startswith("utf") else "#=.")
    lines = list(view.lines(lines_of) if isinstance(view, Hosts) else lines_of(view))
    for line in lines:
        line.overflow = "fold"
        line.plain = (
            line.plain.rstrip().encode(console.encoding, "replace").decode(console.encoding)
        )
    return Group(*lines)


def _lines(machine: Status, marks: str) -> Iterator[Text]:
    for gpu in machine.gpus:
        mode = "" if gpu.mode in ("shared", None) else f", {gpu.mode}"
        title = (f"GPU {gpu.index}", "bold")
        if gpu.fault:
            yield Text.assemble(title, "  ", (f"cannot be used: {gpu.fault}", "red"))
            continue
        load = "" if gpu.load is None else f", load {gpu.load:.0%}"
        yield Text.assemble(title, f"  {gpu.name}, {amount(gpu.total)}{mode}{load}")
        yield _bar(gpu, marks)
        for lease in gpu.leases:
            yield from _lease(lease, "")
        for outsider in gpu.outsiders:
            what = {"compute": "no lease", "released": "after release"}.get(outsider.kind)
            use = f"{amount(outsider.used)} ({what or outsider.kind})"
            yield from _row(
                outsider.pid, outsider.user or "", outsider.program or "", "", use, "dim"
            )
    if machine.queue:
        yield Text("Queue", "bold")
    for waiter in machine.queue:
        asked = "(stopped)" if waiter.stopped else waiter.request
        asked += ", low priority" if waiter.priority == "low" else ""
        label = _with_id(waiter.job, waiter.label)
        yield from _row(waiter.pid, waiter.user, label, show_duration(waiter.age), asked, "")
        if waiter.held_back:
            yield Text(f"{_INDENT}held back: {waiter.held_back}", "yellow")
    if sentences := rules(machine):
        yield Text("House rules", "bold")
        yield from (Text(f"  {sentence}") for sentence in sentences)
    yield from map(Text, backlog(machine))
    for text in warnings(machine):
        yield Text(text, "red")


def _bar(gpu: GpuStatus, marks: str) -> Text:
    used, reserved = gpu.used or 0, gpu.reserved or 0
    whole = used + reserved + (gpu.available or 0) if gpu.available or reserved else gpu.total or 1
    cells = [round(_BAR * used / whole), round(_BAR * (used + reserved) / whole)]
    return Text.assemble(
        "  ",
        (marks[0] * cells[0], "cyan"),
        (marks[1] * (cells[1] - cells[0]), "yellow"),
        (marks[2] * (_BAR - cells[1]), "green"),
        *("  ", (f"{used / 2**30:.1f} used", "cyan")),
        *(", ", (f"{reserved / 2**30:.1f} reserved", "yellow")),
        *(", ", (f"{(gpu.available or 0) / 2**30:.1f} GiB free", "green")),
    )


def _lease(lease: LeaseStatus, indent: str) -> Iterator[Text]:
    label = indent + _with_id(lease.job, lease.label)
    if lease.pid is None:
        label = "(entry cannot be read)"
    use = f"{amount(lease.used)} of {amount(lease.memory)}"
    if lease.parked_seconds is not None:
        use = "parked"
    elif lease.over:
        use += " OVER"
    yield from _row(
        lease.pid,
        lease.user or "",
        label,
        show_duration(lease.age),
        use,
        "red" if lease.over else "",
    )
    if text := remarks(lease):
        yield Text(f"{_INDENT}{text}", "red" if lease.strayed else "yellow")
    for part in lease.parts:
        yield from _lease(part, f"{indent}> ")


def _with_id(job: int | None, label: str | None) -> str:
    return f"[{job}] {label or ''}" if job else label or ""


def _row(
    pid: int | None, user: str, label: str, age: str, memory: str, style: str
) -> Iterator[Text]:
    """Nothing is cut, since the rows of a sweep often differ only in their last characters."""
    below = []
    if cell_len(user) > _USER_WIDTH or cell_len(label) > _LABEL_WIDTH:
        below, label = [label], ""
    cells = set_cell_size(f"{user:{_USER_WIDTH}} {label}", _USER_WIDTH + 1 + _LABEL_WIDTH)
    yield Text(f"  {pid or '':>7} {cells} {age:>6}  {memory}", style)
    for line in (line for text in below if text for line in chop_cells(text, 80 - len(_INDENT))):
        yield Text(_INDENT + line, style)
