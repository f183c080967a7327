"""The rule behind ``mem="auto"``."""

import pytest
from hypothesis import given, strategies as st

from gpusession._core import sizing
from gpusession._core.sizes import GiB, MiB, allowance
from gpusession._core.sizing import HighWater, Run, estimate, peak_of, size_after, with_margin

peaks = st.integers(500 * MiB, 80 * GiB)
runs = st.builds(
    Run, st.sampled_from(["done", "out_of_memory", "other"]), peaks, st.just(0) | peaks
)
#: Newest first, each with whether it had the very same arguments.
histories = st.lists(st.tuples(runs, st.booleans()), max_size=12)


def asked(history):
    found = estimate([run for run, same in history if same], [run for run, _ in history])
    return float("inf") if found.whole else found.nbytes


def done(gibibytes, same=True):
    return Run("done", 80 * GiB, int(gibibytes * GiB)), same


@given(histories, runs, st.booleans())
def test_only_a_success_lowers_it_and_a_failure_to_fit_doubles_it(history, run, same):
    after = asked([(run, same), *history])
    if run.outcome != "done" or not run.peak:
        assert after >= asked(history)
    if same:
        assert after >= (2 * run.budget if run.outcome == "out_of_memory" else run.peak)


@given(histories, peaks, st.booleans())
def test_a_need_that_has_changed_is_followed_within_a_few_runs(history, peak, same):
    history = [(run, False) for run, _ in history] if not same else history
    recent = [done(peak / GiB, same)] * (sizing.RECENT_SAME if same else sizing.RECENT_ANY)
    fragmented = any(run.outcome == "out_of_memory" for run, _ in history)
    assert peak < asked(recent + history) <= (2.6 if fragmented else 1.3) * peak + 544 * MiB


@given(st.integers(0, 80 * GiB), st.integers(300 * MiB, 900 * MiB))
def test_the_cap_holds_the_data_and_the_budget_is_close_to_the_peak(data, context):
    budget = with_margin(data + context)
    assert data <= budget - allowance(budget)
    assert budget <= 1.3 * (data + context) + 512 * MiB


def test_the_same_arguments_count_first():
    assert asked([done(20, same=False), done(2)]) == with_margin(2 * GiB)
    assert asked([done(2, same=False), done(20, same=False)]) == with_margin(20 * GiB)
    assert asked([(Run("other", GiB, GiB), True), done(0)]) == float("inf")


def test_a_budget_that_fragmentation_broke_is_not_tried_again_until_the_need_falls():
    failed = Run("out_of_memory", with_margin(10 * GiB), 10 * GiB), True
    assert asked([done(10)] * 20 + [failed]) > failed[0].budget
    assert asked([done(8)] * 3 + [done(10), failed]) == with_margin(8 * GiB)
    assert asked([done(7)] * 3 + [failed]) == with_margin(7 * GiB)  # The job was made smaller.


@pytest.mark.parametrize(
    ("samples", "marks", "peak"),
    [
        ([{1: 21}], {1: (2, 20)}, 3),  # A cache.
        ([{1: 1}], {1: (9, 9)}, 9.375),  # A spike.
        ([{1: 21, 2: 21}], {1: (2, 20), 2: (10, 20)}, 14),  # Two at once.
        ([{1: 21}, {2: 11}], {1: (2, 20), 2: (10, 10)}, 11),  # One after the other.
        ([{1: 21}, {2: 11}], {1: (2, 20)}, 11),  # The second keeps no mark.
        ([], {1: (1, 1), 2: (2, 2)}, 4.5),  # A container.
    ],
)
def test_a_peak_is_what_was_needed(samples, marks, peak):
    samples = [{("a", pid): used * GiB for pid, used in sample.items()} for sample in samples]
    marks = [HighWater("a", pid, used * GiB, pool * GiB) for pid, (used, pool) in marks.items()]
    assert peak_of(samples, marks) == peak * GiB


@given(st.integers(0, 60 * GiB), st.floats(1, 3), st.integers(384 * MiB, 900 * MiB))
def test_a_pool_that_was_not_mostly_cache_fits_again_and_the_budget_stays_close(
    data, slack, context
):
    pool = int(data * slack)
    budget = size_after(Run("done", 200 * GiB, data + context, pool + context))
    assert budget <= 1.5 * (data + context) + GiB
    if slack < 1.4:
        assert pool <= budget - allowance(budget)


def test_a_budget_that_a_pool_has_filled_does_not_creep_up():
    budget = 9 * GiB
    assert size_after(Run("done", budget, 13 * GiB // 2, budget - 300 * MiB)) == budget


def test_a_run_that_no_card_could_hold_says_nothing_about_other_arguments():
    attempts = [Run("out_of_memory", n * GiB, n * GiB, arguments="huge") for n in (24, 12, 6)]
    success = Run("done", 24 * GiB, 2 * GiB, arguments="small")
    assert estimate([], [*attempts, success], most=24 * GiB).nbytes == with_margin(2 * GiB)
    assert estimate(attempts, [*attempts, success], most=24 * GiB).nbytes > 24 * GiB
    assert estimate([], [*attempts[1:], success], most=24 * GiB).nbytes == 24 * GiB


@given(histories, peaks)
def test_a_floor_is_never_undercut_and_takes_the_place_of_a_whole_gpu(history, floor):
    known = estimate([run for run, same in history if same], [run for run, _ in history])
    found = sizing.at_least(floor, known)
    assert not found.whole
    assert floor <= found.least <= found.nbytes
