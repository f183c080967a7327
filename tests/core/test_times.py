"""Lengths of time and points in time are read as people type them."""

from datetime import datetime

import pytest

from gpusession import InvalidRequestError
from gpusession._core.durations import parse_duration
from gpusession._core.moments import parse_moment

NOW = datetime(2026, 12, 10, 9, 15).timestamp()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("1:30:00", 5400), ("0:00:05", 5), ("48:00:00", 172800), ("1-12:00:01", 129601)],
)
def test_a_length_in_the_form_of_a_clock(text, seconds):
    assert parse_duration("max_time", text) == seconds


@pytest.mark.parametrize("text", ["1:30", "1:60:00", "1:2:3", ":30:00", "-1:00:00"])
def test_a_length_that_could_mean_two_things_is_refused(text):
    with pytest.raises(InvalidRequestError, match="1:30:00"):
        parse_duration("max_time", text)


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("2026-12-01", datetime(2026, 12, 1)),
        ("2026-12-01 18:30", datetime(2026, 12, 1, 18, 30)),
        ("2026-12-01 8:30", datetime(2026, 12, 1, 8, 30)),
        ("2026-12-01T18:30:05", datetime(2026, 12, 1, 18, 30, 5)),
        ("2026-12-01T18:30Z", datetime.fromisoformat("2026-12-01T18:30+00:00")),
        ("2026-12-01T18:30-05:00", datetime.fromisoformat("2026-12-01T23:30+00:00")),
        ("today", datetime(2026, 12, 10)),
        ("Yesterday", datetime(2026, 12, 9)),
        ("1:30:00", datetime(2026, 12, 10, 7, 45)),
        ("2h", datetime(2026, 12, 10, 7, 15)),
    ],
)
def test_a_point_in_time(text, moment):
    assert parse_moment("--since", text, NOW) == moment.timestamp()


@pytest.mark.parametrize(
    ("text", "moment"),
    [("2026-12-01", datetime(2026, 12, 2)), ("2026-12-01 18:30", datetime(2026, 12, 1, 18, 30))],
)
def test_a_date_as_an_end_includes_that_day(text, moment):
    assert parse_moment("--until", text, NOW, end_of_day=True) == moment.timestamp()


@pytest.mark.parametrize("text", ["", "soon", "2026-13-01", "12/01/2026", "18:30", "9999-12-31"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(InvalidRequestError, match="2026-12-01 18:30"):
        parse_moment("--until", text, NOW, end_of_day=True)
