"""The usage file over time: what a sample stands for, thinning, and the limits of a report."""

import itertools
import sqlite3
import time
from contextlib import closing
from datetime import datetime

import pytest
from hypothesis import given, strategies as st

from gpusession._usage import periods
from gpusession._usage.file import UsageFile
from gpusession._usage.recording import record
from gpusession._usage.report import report_of
from gpusession._usage.sample import Holding, Sample
from gpusession._usage.totals import totals_between
from testbed import lab_history
from testbed.lab_history import DAY, HOUR

[GPU] = lab_history.gpu_names(1)
#: 2024-01-01, midnight in UTC.
START = 1704067200


def busy(moment, share=1.0):
    return Sample(moment, {GPU: {"a": Holding(leased=share)}}, frozenset("b"))


def stored(file):
    query = "SELECT id, start, end, sampled FROM periods ORDER BY start"
    return [periods.Period(*row) for row in file.read(lambda db: db.execute(query).fetchall())]


def report(file, since, until):
    return report_of(file.read(lambda db: totals_between(db, since, until)))


@pytest.fixture
def file(tmp_path):
    return UsageFile(tmp_path / "usage.db")


@pytest.fixture
def zone(monkeypatch):
    def zone(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    yield zone
    monkeypatch.undo()
    time.tzset()


def test_no_order_of_samples_counts_a_moment_twice(file):
    file.write(lambda db: None)

    @given(st.lists(st.tuples(st.floats(0, 3000), st.sampled_from([1, 60, 700])), min_size=1))
    def check(samples):
        with closing(sqlite3.connect(file.path)) as db:  # It never commits.
            for offset, every in samples:
                record(db, busy(START + offset), every)
            spans = db.execute("SELECT start, end FROM periods ORDER BY start").fetchall()
            totals = totals_between(db, 0, START + DAY)
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
        assert totals.sampled == pytest.approx(sum(end - start for start, end in spans))
        assert totals.holdings[GPU, "a"].leased == pytest.approx(totals.sampled)
        for start, end in spans:  # Nothing is made up: each end is near a sample.
            for edge in (start - START, end - START):
                assert any(t - 1.5 * every - 1e-3 <= edge <= t + 1e-3 for t, every in samples)

    check()


def test_a_late_sample_leaves_no_gap_and_a_missing_one_does(file):
    lab_history.write(file, [busy(START + t) for t in (60, 125, 179, 240, 360)], 60)
    spans = [(period.start - START, period.end - START) for period in stored(file)]
    assert spans == [(0, 240), (300, 360)]


@pytest.mark.slow
def test_thinning_keeps_every_sum_and_bounds_the_file(file, zone):
    zone("UTC")
    hours = [hour for hour in range(1, 60 * 24 + 1) if hour % 7]
    lab_history.write(file, [busy(START + hour * HOUR, hour % 5 / 4) for hour in hours], HOUR)
    found = report(file, START, START + 60 * DAY)
    assert found.sampled_hours == pytest.approx(len(hours))
    assert found.users[0].gpu_hours == pytest.approx(sum(hour % 5 / 4 for hour in hours))
    assert found.users[1].waited_hours == pytest.approx(len(hours))
    lengths = [period.end - period.start for period in stored(file)]
    assert set(lengths[-periods.UNTHINNED :]) == {300}
    assert max(lengths[-periods.HOURLY :]) == HOUR
    assert max(lengths) == DAY
    assert len(lengths) <= periods.HOURLY + 20


@pytest.mark.parametrize("name", ["IST-5:30", "CET-1CEST,M3.5.0,M10.5.0/3"])
def test_thinned_days_are_local_days(file, zone, monkeypatch, name):
    zone(name)
    monkeypatch.setattr(periods, "HOURLY", periods.UNTHINNED + 24)
    first, second, third, last = (datetime(2024, 10, day).timestamp() for day in (26, 27, 28, 31))
    moments = range(int(first) + 1800, int(last), 1800)
    lab_history.write(file, [busy(t, float(second < t <= third)) for t in moments], 1800)
    assert (stored(file)[1].start, stored(file)[1].end) == (second, third)
    assert report(file, second, third).users[0].gpu_hours == pytest.approx((third - second) / HOUR)


def test_a_clock_far_ahead_thins_nothing(file):
    lab_history.write(file, [busy(START + 10 * HOUR)], 10 * HOUR)
    before = stored(file)
    lab_history.write(file, [busy(START + 1000 * DAY)], 60)
    assert stored(file)[:-1] == before


def test_a_date_as_until_includes_its_day_and_a_cut_period_counts_in_part(books):
    books = books(1)
    lab_history.write(books.file, [busy(START + 3 * DAY)], 3 * DAY)
    day = books.usage("--since", "2024-01-02", "--until", "2024-01-02", TZ="UTC")
    assert (day["since"], day["until"], day["sampled_hours"]) == (START + DAY, START + 2 * DAY, 24)
    part = books.usage("--since", "2024-01-01 00:30", "--until", "2024-01-01 02:15", TZ="UTC")
    assert part["users"][0]["gpu_hours"] == pytest.approx(1.75)


def test_a_report_covers_30_days_by_default_and_never_the_future(books):
    books = books(1)
    lab_history.write(books.file, [busy(START)], HOUR)
    found = books.usage("--until", "2999-01-01")
    assert found["until"] <= time.time()
    assert (found["sampled_hours"], found["unknown_hours"]) == (0, pytest.approx(30 * 24))
    assert (found["users"], found["gpus"]) == ([], [])
