"""Which of a user's queued jobs stand in the machine's line."""

from collections import Counter

from hypothesis import given, strategies as st

from gpusession._core.backlog import MOST, MOST_PER_PLACE, Candidate, to_stand_in_line


def batch(number, request="8G", place="any", **options):
    """The next job of a batch. Its id is 100 times the batch's."""
    return Candidate(100 * number, number, request, place, **options)


def chosen(*candidates):
    return [candidate.batch for candidate in to_stand_in_line(candidates)]


@st.composite
def backlogs(draw):
    """Up to 40 batches. As in the runner, a request includes its priority."""
    found = []
    for number in range(draw(st.integers(0, 40))):
        size, place = draw(st.integers(1, 6)), draw(st.sampled_from("abcdef"))
        low, goes_next = draw(st.booleans()), draw(st.booleans())
        found.append(batch(number + 1, f"{size}G {low}", place, low=low, next=goes_next))
    return found


def test_an_empty_backlog_gives_an_empty_line():
    assert chosen() == []


def test_batches_with_the_same_request_start_in_order():
    assert chosen(batch(3), batch(1), batch(2)) == [1]


def test_a_different_request_stands_in_line_too():
    assert chosen(batch(2, "1G"), batch(1, "80G"), batch(3, "1G")) == [1, 2]


def test_the_same_request_for_other_gpus_stands_in_line_too():
    assert chosen(batch(1, place="0"), batch(2, place="1")) == [1, 2]


def test_the_latest_batch_that_is_to_go_next_comes_first():
    urgent = batch(2, "2G", next=True), batch(3, "3G", next=True)
    assert chosen(batch(1, "1G"), *urgent) == [3, 2, 1]


def test_a_batch_that_is_to_go_next_replaces_an_earlier_one_with_its_request():
    assert chosen(batch(1), batch(2, next=True)) == [2]


def test_a_low_job_stays_out_while_a_normal_one_waits_for_the_same_gpus():
    assert chosen(batch(1, "1G", low=True, next=True), batch(2)) == [2]


def test_a_low_job_for_other_gpus_stands_behind_the_normal_ones():
    assert chosen(batch(1, place="0", low=True), batch(2, place="1")) == [2, 1]


def test_only_the_earliest_requests_for_the_same_gpus_stand_in_line():
    numbers = range(1, MOST_PER_PLACE + 3)
    assert chosen(*(batch(n, f"{n}G") for n in numbers)) == list(numbers[:MOST_PER_PLACE])


def test_a_late_batch_for_other_gpus_gets_into_a_full_line():
    crowd = [batch(n, f"{n}G", place=str(n // MOST_PER_PLACE)) for n in range(MOST)]
    line = chosen(*crowd, batch(99, place="other"))
    assert len(line) == MOST
    assert line[-1] == 99


@given(backlogs())
def test_every_place_is_served_within_the_limits(candidates):
    line = to_stand_in_line(candidates)
    per_place = Counter(candidate.place for candidate in line)
    assert set(per_place) == {candidate.place for candidate in candidates}
    assert max(per_place.values(), default=0) <= MOST_PER_PLACE
    assert len(line) <= MOST


@given(st.data(), backlogs())
def test_the_order_in_which_the_store_lists_batches_does_not_matter(data, candidates):
    shuffled = data.draw(st.permutations(candidates))
    assert to_stand_in_line(shuffled) == to_stand_in_line(candidates)
