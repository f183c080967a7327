"""The page and its timeline, and names that look like code."""

import csv
import io
import time
from html.parser import HTMLParser

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpusession._usage import timeline
from gpusession._usage.sample import Holding, Sample
from gpusession._usage.timeline import Block, Layer
from testbed import lab_history
from testbed.lab_history import DAY, HOUR

NAMES = ["<script>alert(1)</script>", '=cmd|"x"\\', "$\\frac{$ &amp;", "_\u5b66\u751f"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], {}
        self._open = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]
        if tag in ("td", "li", "text", "p"):
            self._open = self.texts.setdefault(tag, [])
            self._open.append("")

    def handle_endtag(self, tag):
        if tag in ("td", "li", "text", "p"):
            self._open = []

    def handle_data(self, data):
        if self._open:
            self._open[-1] += data


def page(books, *arguments):
    path = books.lab.folder / "usage.html"
    done = books.lab.command("usage", "--html", path, *arguments)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    return Page(path)


def test_blocks_show_who_held_what_and_what_is_unknown(books):
    file, [gpu] = books(1).file, lab_history.gpu_names(1)
    start = 1704067200
    hours = {
        1: {"b": Holding(leased=0.5)},
        2: {"a": Holding(leased=0.25, idle=0.25), "b": Holding(leased=0.5)},
        4: {"c": Holding(unleased=0.1), "d": Holding(unleased=0.2)},
        5: None,
    }
    lab_history.write(
        file, [Sample(start + h * HOUR, {gpu: held}) for h, held in hours.items()], HOUR
    )
    columns = file.read(lambda db: timeline.read_columns(db, start, start + 5 * HOUR))
    blocks = timeline.blocks_of(columns, gpu.uuid, ["a", "b"])
    assert [
        b._replace(start=(b.start - start) / HOUR, end=(b.end - start) / HOUR) for b in blocks
    ] == [
        Block(Layer("working", "b"), 0, 2, 0, 0.5),
        Block(Layer("idle", "a"), 1, 2, 0.5, 0.75),
        Block(Layer("unknown"), 2, 3, 0, 1),
        Block(Layer("unleased"), 3, 4, 0, 0.3),
        Block(Layer("unknown"), 4, 5, 0, 1),
    ]


@pytest.mark.slow
def test_names_and_labels_stay_text_in_the_page_the_metrics_and_the_csv(books):
    books = books(4)
    for name in NAMES:
        holder = books.lab.process()
        holder(f"import pwd; pwd.getpwuid = lambda uid: pwd.struct_passwd([{name!r}] + [''] * 6)")
        holder("dev = acquire(label='</td><img src=x onerror=alert(1)>')")
    books.once("1h", "--prometheus", books.metrics)
    found = page(books)
    assert not found.tags & {"script", "img", "link", "iframe"}
    assert all(link.startswith("#") for link in found.links)
    assert "</td><img src=x onerror=alert(1)>" in found.texts["td"]
    for place in ("td", "li", "text"):
        assert set(NAMES) <= set(found.texts[place])
    families = text_string_to_metric_families(books.metrics.read_text(encoding="utf-8"))
    [leased] = (family for family in families if family.name == "gpusession_leased_bytes")
    assert {sample.labels["user"] for sample in leased.samples} == set(NAMES)
    rows = csv.DictReader(io.StringIO(books.lab.command("usage", "--csv").stdout))
    assert {row["user"] for row in rows} == {*NAMES, "'" + NAMES[1]} - {NAMES[1]}


@pytest.mark.slow
def test_a_month_of_many_users_is_drawn_without_a_driver(books):
    books = books(1, init_error=18)
    gpus, users = lab_history.gpu_names(8), lab_history.user_names(20)
    now = int(time.time())
    samples = lab_history.lab_samples(gpus, users, now - 30 * DAY, now, 6 * HOUR)
    lab_history.write(books.file, samples, 6 * HOUR)
    found = page(books)
    assert found.texts["li"][12:] == ["8 more"]
    assert set(users) <= set(found.texts["td"])
    assert {f"GPU {index}" for index in range(8)} <= set(found.texts["text"])
    assert "version mismatch" in found.texts["p"][-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "limits", [("--since", "2s"), ("--until", "9d"), ("--since", "1970-01-01")]
)
def test_a_page_can_cover_any_time(books, limits):
    books = books(1)
    books.once("1h")
    assert "hours sampled" in page(books, *limits).texts["p"][0]
