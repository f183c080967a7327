"""A short soak. The `soak` nox session runs the long one."""

import pytest

from testbed.soak import FAULTS, soak


@pytest.mark.slow
def test_a_short_soak_finds_no_fault():
    result = soak("--processes", 60, "--grants", 400, "--seconds", 500)
    assert result["grants"] >= 400
    assert result["kills"] > 0
    assert result["parks"] > 0
    assert not any(result[fault] for fault in FAULTS), result


@pytest.mark.slow
def test_the_soak_fails_without_the_ledgers_lock():
    # A race cannot be had on demand, so it gets several tries.
    tries = (
        soak("--processes", 60, "--grants", 300, "--seconds", 25, "--without-lock")
        for _ in range(5)
    )
    assert any(result["over_admissions"] for result in tries)
