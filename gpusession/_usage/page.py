"""The page of `gpusession usage --html`: one file, with no script, that needs no network."""

from collections.abc import Iterator, Sequence
from html import escape

from .._core.durations import show_duration
from .._core.text import Table, inert
from .._status import GpuStatus, Status, amount, remarks
from . import chart
from .report import Report, show_time
from .sample import user_name
from .totals import Totals

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 14px/1.4 Helvetica, Arial, sans-serif; color: #1a1a1a; background: white;
       max-width: 1200px; margin: 24px auto; padding: 0 16px; }
h1 { font-size: 22px; margin: 0; }
h2, caption { font-size: 16px; font-weight: bold; text-align: left; margin: 18px 0 6px; }
p { color: #555; margin: 4px 0; }
figure { margin: 14px 0 0; overflow-x: auto; }
ul { display: flex; flex-wrap: wrap; gap: 2px 18px; list-style: none; margin: 0; padding: 0; }
li i { display: inline-block; width: 20px; height: 11px; margin-right: 5px; }
svg { width: 100%; min-width: 800px; height: auto; }
section { display: flex; flex-wrap: wrap; gap: 0 48px; align-items: flex-start; overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 2px 14px 2px 0; text-align: left; border-bottom: 1px solid #e4e4e4; }
th { color: #555; font-weight: normal; }
td { max-width: 32em; overflow-wrap: break-word; }
#hours :is(th, td):not(:first-child) { text-align: right; padding: 2px 0 2px 16px; }
</style>
"""
_EXPLANATION = (
    "A GPU-hour is a whole card's memory held for an hour. The height of a row is one GPU's memory."
)
_HOLDER_HEADINGS = "GPU", "free", "user", "job", "for", "uses", "budget", ""


def page_of(report: Report, columns: Sequence[Totals], present: Status | str) -> str:
    """*present* is the machine's status, or the reason why there is none."""
    host = present.host if isinstance(present, Status) else None
    title = f"GPU usage on {host}" if host else "GPU usage"
    parts = [_HEAD, _element("title", title), _element("h1", title)]
    parts.append(_element("p", f"{report.summary()} {_EXPLANATION}"))
    if report.gpus:
        parts.append(f"<figure>{_legend(report)}{chart.draw(report, columns)}</figure>")
    parts.append(f'<section id="hours">{"".join(t.html() for t in report.tables())}</section>')
    if isinstance(present, Status):
        parts.append(f'<section id="now">{"".join(t.html() for t in _tables(present))}</section>')
    else:
        parts += [_element("h2", "Now"), _element("p", f"The present state is unknown. {present}")]
    return "\n".join([*parts, "</html>\n"])


def _element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(inert(text, None))}</{tag}>"


def _legend(report: Report) -> str:
    entries = list(chart.user_colours(report).items())
    if others := len(report.holders()) - len(entries):
        entries.append((f"{others} more", chart.OTHERS_COLOUR))
    items = (f'<li><i style="background: {c}"></i>{_element("span", n)}</li>' for n, c in entries)
    return f"<ul>{''.join(items)}</ul>"


def _tables(status: Status) -> Iterator[Table]:
    rows: list[Sequence[object]] = []
    for gpu in status.gpus:
        first, *others = list(_holders(gpu)) or [("",) * 5 + (gpu.fault,)]
        rows.append((gpu.index, amount(gpu.available), *first))
        rows += [("", "", *row) for row in others]
    yield Table(f"Now, at {show_time(status.time or 0)}", _HOLDER_HEADINGS, rows)
    if status.queue:
        waiters = [(w.user, w.label, show_duration(w.age), w.request) for w in status.queue]
        yield Table("Waiting", ("user", "job", "for", "request"), waiters)


def _holders(gpu: GpuStatus) -> Iterator[tuple[str | None, ...]]:
    for lease in gpu.leases:
        age, used, budget = show_duration(lease.age), amount(lease.used), amount(lease.memory)
        yield user_name(lease.user), lease.label, age, used, budget, remarks(lease)
    for outsider in gpu.outsiders:
        remark = "no lease" if outsider.kind == "compute" else outsider.kind
        yield user_name(outsider.user), outsider.program, "", amount(outsider.used), "", remark
