"""Limits, reservations and the users' turns."""

import pytest

from gpusession._core import queue, turns
from gpusession._core.backlog import Candidate, find_held_back, to_stand_in_line
from gpusession._core.model import Card, Holder, Lease, Offer, Part, Reading, Snapshot, Waiter, Want
from gpusession._core.policy import Policy, Reservation
from gpusession._core.sizes import WHOLE, GiB, Size

NOW = 10_000
CARDS = [Card(n, f"GPU-{n}", "model", memory=24 * GiB) for n in range(4)]
ALL = tuple(card.uuid for card in CARDS)
HALF = Size(nbytes=12 * GiB)


def lease(user, gpu, size=WHOLE, **fields):
    parts = {f"GPU-{gpu}": Part(size.nbytes or 24 * GiB)}
    return Lease(f"{user}{gpu}", Holder(1, user, ord(user), True), parts, size, 1, **fields)


def waiter(user, arrival=NOW, size=WHOLE, count=1, gpus=ALL, **fields):
    holder, when = Holder(2, user, ord(user), True), arrival * 10**9
    return Waiter(f"{user}{arrival}", holder, Want(size, count, gpus, **fields), when, when)


def snapshot(policy, leases, waiters):
    readings = tuple(Reading(card, 24 * GiB, 0, 0) for card in CARDS)
    return Snapshot(readings, tuple(leases), tuple(waiters), (), NOW, CARDS, policy)


def outcome(policy, leases, *waiters):
    """The GPUs that the last waiter gets, or else the causes."""
    verdict = queue.decide(snapshot(policy, leases, waiters), lambda a, b: 2)[waiters[-1].id]
    return [int(uuid[-1]) for uuid in verdict.grant] or {fit.cause for fit in verdict.fits.values()}


@pytest.mark.parametrize(
    ("leases", "is_granted"),
    [
        ([lease("a", 0, HALF)], True),
        ([lease("a", 0, HALF), lease("a", 1, HALF)], False),
        ([lease("a", 0, HALF), lease("a", 0, HALF, parent="a0")._replace(id="x", since=2)], True),
        ([lease("a", 0, released=True)], True),
        ([lease("a", 0, low=True, offer=Offer("now"))], True),
        ([lease("a", 0, low=True, parkable=True)], False),  # It has proved impossible to park.
        ([lease("b", 0)], True),
    ],
)
def test_what_counts_towards_a_limit(leases, is_granted):
    found = outcome(Policy(1), leases, waiter("a", size=HALF))
    assert (found != {"user_limit"}) == is_granted


def test_grants_that_are_made_together_keep_to_the_limit():
    assert outcome(Policy(2), [], *(waiter("a", n) for n in range(3))) == {"user_limit"}


def test_a_request_that_its_own_leases_keep_out_for_good_is_told_apart():
    assert outcome(Policy(1), [], waiter("a", count=2)) == {"above_user_limit"}
    assert outcome(Policy(1), [lease("a", 0, HALF)], waiter("a", owner="a0")) == {
        "behind_own_lease"
    }
    leases = [lease("a", 0, HALF), lease("a", 1, HALF)]
    first, second = (
        waiter("a", n, gpus=(f"GPU-{n}",), replaces=f"a{n}", owner=f"a{n}") for n in (0, 1)
    )
    assert outcome(Policy(1), leases, second, first) == {"user_limit"}
    assert outcome(Policy(1), leases, first, second) == {"behind_own_lease"}


def test_a_reservations_users_are_placed_there_first_and_outside_their_limit():
    policy = Policy(1, {}, (Reservation((2, "gpu-3"), ("a",)),))
    assert outcome(policy, [], waiter("a")) == [2]
    assert outcome(policy, [lease("a", 0)], waiter("a", count=2)) == [2, 3]
    assert "user_limit" in outcome(policy, [lease("b", 2), lease("b", 3)], waiter("a", count=2))


@pytest.mark.parametrize(
    ("reservation", "request_", "is_granted"),
    [
        (Reservation((0,), ("b",)), {}, False),
        (Reservation((0,), ("b",)), {"low": True, "parkable": True}, True),
        (Reservation((0,), ("b",)), {"low": True}, False),
        (Reservation((0,)), {"low": True, "parkable": True}, False),
        (Reservation((0,)), {"returning": True}, True),
        (Reservation((0,), ("b",), end=NOW), {}, True),
        (Reservation((0,), ("b",), start=NOW + 100), {}, True),
        (Reservation((0,), ("b",), start=NOW + 100), {"max_time": 99}, True),
        (Reservation((0,), ("b",), start=NOW + 100), {"max_time": 101}, False),
    ],
)
def test_who_may_start_on_a_reserved_gpu(reservation, request_, is_granted):
    found = outcome(Policy(reservations=(reservation,)), [], waiter("a", gpus=ALL[:1], **request_))
    assert found == ([0] if is_granted else {"reserved"})


def test_a_reservation_gives_no_hope_to_a_request_that_the_limit_rules_out():
    policy = Policy(0.5, {}, (Reservation((3,), ("b",)),))
    assert outcome(policy, [], waiter("a")) == {"above_user_limit"}
    task = waiter("a", size=HALF, owner="a0")
    assert outcome(policy, [lease("a", 0, HALF)], task) == {"behind_own_lease"}


@pytest.mark.parametrize("placing", ["spread", "order"])
def test_a_request_for_more_gpus_than_are_reserved_for_it_includes_those(placing):
    policy = Policy(1, {}, (Reservation((3,), ("a",)),))
    assert outcome(policy, [], waiter("a", count=2, policy=placing)) == [0, 3]


@pytest.mark.parametrize("users", [(), ("b",)])
def test_a_job_that_is_running_may_grow_on_a_reserved_gpu_but_a_new_session_may_not_start(users):
    policy = Policy(reservations=(Reservation((0,), users),))
    more = waiter("a", gpus=ALL[:1], replaces="a0")
    assert outcome(policy, [lease("a", 0, HALF)], more) == [0]
    assert outcome(policy, [lease("a", 0, HALF, released=True)], more) == {"reserved"}


def order(leases, waiters):
    new = turns.new_turns(snapshot(None, leases, waiters), (NOW + 1) * 10**9)
    return [w.id[0] for w in sorted(waiters, key=lambda w: new.get(w.id, w.turn))]


def test_a_long_line_needs_only_one_turn_changed():
    waiters = [
        waiter(user, NOW - 900 + n)._replace(turn=(NOW - 9 + "ab".index(user)) * 10**9)
        for n, user in enumerate("ab" * 100)
    ]
    assert len(turns.new_turns(snapshot(None, [lease("a", 0)], waiters), NOW * 10**9)) == 1
    assert order([lease("a", 0)], waiters)[:2] == ["b", "a"]


def test_the_user_who_holds_least_goes_first_and_equals_keep_their_turns():
    leases = [lease("a", 0), lease("a", 1), lease("b", 2, HALF), lease("c", 3, low=True)]
    waiters = [waiter(user, NOW - 9 + n) for n, user in enumerate("abcda")]
    assert order(leases, waiters) == list("cdbaa")


def test_a_waiter_is_passed_for_an_hour_at_most():
    assert order([lease("a", 0)], [waiter("a", NOW - 3500), waiter("b")]) == ["b", "a"]
    assert order([lease("a", 0)], [waiter("a", NOW - 3700), waiter("b")]) == ["a", "b"]


def test_a_job_that_a_rule_holds_back_keeps_out_only_its_like():
    long, alike = (Candidate(n, n, "8G", "any", max_time="9h") for n in (1, 2))
    short, low = Candidate(3, 3, "8G", "any", max_time="1h"), Candidate(4, 4, "8G-", "any", True)
    assert to_stand_in_line([long, alike, short], held_back=[1]) == [long, short]
    assert to_stand_in_line([long, low], held_back=[1]) == [long, low]
    assert to_stand_in_line([long, low]) == [long]


def test_edited_jobs_keep_their_order_but_pass_one_that_a_rule_holds_back():
    large, small, smaller = (Candidate(n, n, f"{9 - n}G", "any", origin=1) for n in (1, 2, 3))
    assert to_stand_in_line([large, small, smaller]) == [large]
    assert to_stand_in_line([large, small, smaller], held_back=[1]) == [large, small]


def test_an_edited_job_also_passes_one_that_is_like_another_submits_held_back_job():
    held, alike = Candidate(1, 1, "8G", "any"), Candidate(2, 2, "8G", "any")
    edited = Candidate(3, 3, "2G", "any", origin=2)
    assert to_stand_in_line([held, alike, edited], held_back=[1]) == [held, edited]


def test_the_next_job_of_a_sweep_counts_as_held_back_until_its_own_verdict():
    started, following = (Candidate(n, 1, "auto", "any") for n in (1, 2))
    candidates = [following, Candidate(9, 2, "20G", "any", origin=1)]
    assert find_held_back(candidates, {9: False}, {started.like}) == {2}
    assert find_held_back(candidates, {9: False, 2: False}, {started.like}) == set()
    assert find_held_back(candidates, {9: False}, set()) == set()


def test_a_job_that_is_to_go_next_replaces_its_like_that_a_rule_holds_back():
    held, urgent = Candidate(1, 1, "8G", "any"), Candidate(2, 2, "8G", "any", next=True)
    assert to_stand_in_line([held, urgent], held_back=[1]) == [urgent]
