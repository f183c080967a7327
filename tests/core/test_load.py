"""What a load is, how "auto" packs by it, and whom a low job is paused for."""

import pytest

from gpusession._core import load, queue
from gpusession._core.load import LoadMeter
from gpusession._core.model import (
    Card,
    Holder,
    Lease,
    Load,
    Offer,
    Part,
    Process,
    Reading,
    Snapshot,
    Waiter,
    Want,
)
from gpusession._core.sizes import GiB, Size

HEAVY, LIGHT = Load(0.8, 1, 20), Load(0.05, 0.1, 10)
#: 11 seconds, of which 3 are on the GPU.
SHORT = Load(0.27, 1, 11)
SIZE = Size(nbytes=GiB)


def lease(id, user=1, gpu="a", **fields):
    return Lease(id, Holder(1, f"user{user}", user, True), {gpu: Part(GiB)}, SIZE, **fields)


def snapshot(leases, waiters=(), now=0):
    readings = [Reading(Card(n, uuid, "model"), 80 * GiB, 0, 0) for n, uuid in enumerate("ab")]
    return Snapshot(tuple(readings), tuple(leases), tuple(waiters), now=now)


def grants(leases, want, how_many=1, now=100):
    holder = Holder(2, "user1", 1, True)
    waiters = [Waiter(str(n), holder, want, n, n) for n in range(how_many)]
    verdicts = queue.decide(snapshot(leases, waiters, now), lambda a, b: 2)
    return [uuid for verdict in verdicts.values() for uuid in verdict.grant]


def auto(expected):
    return Want(SIZE, 1, ("a",), auto=True, load=expected)


def test_a_load_is_learned_only_from_time_alone():
    meter = LoadMeter()
    for _ in range(20):
        meter.add(1, 0.56, is_alone=False)
    assert meter.load() is None
    for share in (0, 0.1, 0.1):
        meter.add(1, share, is_alone=True)
    assert meter.load() == Load(0.1, 0.1, None)


def test_a_load_is_taken_over_the_whole_run():
    meter = LoadMeter()
    for share in [0] * 8 + [1] * 3:
        meter.add(1, share, is_alone=True)
    assert meter.load() == SHORT


@pytest.mark.parametrize(("now", "published"), [(0.4, 0.2), (0.5, 0.2), (1, 0.4)])
def test_a_run_that_is_alone_only_in_part_raises_a_load_only_by_working_harder(now, published):
    meter = LoadMeter()
    for is_alone in (False, False, True, True):
        meter.add(1, now, is_alone=is_alone)
    assert meter.combined_with(Load(0.2, 0.5, 20)) == Load(published, now, 20)


def test_a_load_that_was_rounded_to_zero_can_be_raised():
    assert Load(0, 0, 20).updated_by(Load(0.9, 0.9, None)) == Load(0.9, 0.9, 20)


@pytest.mark.parametrize(("expected", "at_once"), [(HEAVY, 1), (SHORT, 3), (LIGHT, 10), (None, 10)])
def test_how_many_of_a_sweep_start_on_an_empty_card(expected, at_once):
    assert len(grants([], auto(expected), how_many=10)) == at_once


def test_an_unknown_load_counts_in_full_where_another_user_works():
    assert len(grants([lease("x", user=2, working=True)], auto(None), how_many=10)) == 1
    assert len(grants([lease("x", user=2, working=False)], auto(None), how_many=10)) == 10
    assert len(grants([], auto(None)._replace(seen_working=("a",)), how_many=10)) == 1


@pytest.mark.parametrize(("share", "at_once"), [(1, 1), (0.64, 1), (0.45, 2), (0.27, 2), (0.09, 6)])
def test_beside_a_colleague_a_sweep_stays_within_one_gpus_worth(share, at_once):
    colleague = lease("x", user=2, working=True)
    assert len(grants([colleague], auto(Load(share, 1, 20)), how_many=10)) == at_once


@pytest.mark.parametrize("light_jobs", range(12))
@pytest.mark.parametrize("first", [HEAVY, None])
def test_beside_a_colleague_no_light_job_passes_its_owners_earlier_one(first, light_jobs):
    own = [lease(str(n), auto=True, load=LIGHT) for n in range(light_jobs)]
    leases = [*own, lease("x", user=2, working=True)]
    assert grants(leases, auto(first)) == grants(leases, auto(LIGHT))


def test_a_guessed_load_packs_a_sweep_but_costs_a_colleague_nothing():
    heavy, light = (auto(None)._replace(guessed_load=guess) for guess in (HEAVY, LIGHT))
    assert len(grants([], heavy, how_many=10)) == 1
    assert len(grants([], light, how_many=10)) == 10
    colleague = lease("x", user=2, working=True, load=LIGHT)
    assert len(grants([colleague], light, how_many=10)) == 1
    assert not grants([colleague], light._replace(auto=False, low=True))


def test_the_next_job_starts_early_unless_a_colleague_would_pay_for_that():
    running = lease("x", auto=True, load=HEAVY, since=100)
    assert not grants([running], auto(HEAVY), now=115)
    assert len(grants([running], auto(HEAVY), how_many=5, now=117)) == 1
    assert not grants([running, lease("y", user=2, working=True)], auto(HEAVY), now=117)


def test_an_idle_lease_and_an_executors_caller_keep_no_auto_job_waiting():
    own = lease("x", auto=True, load=HEAVY._replace(seconds=None))
    assert not grants([own], auto(HEAVY))
    assert grants([own._replace(idle_since=1)], auto(HEAVY))
    assert grants([own], auto(HEAVY)._replace(owner="x"))


def test_a_low_job_is_not_paused_for_its_own_process_that_has_released_a_sub_lease():
    low, left = lease("low", low=True), lease("left", parent="low", released=True, since=1)
    state = snapshot([low, left])
    reading = state.readings[0]._replace(processes=(Process(7, GiB, lease="left"),))
    assert load.rivals(state, reading) == []


def test_a_request_with_a_size_is_admitted_by_memory_alone():
    busy = [lease(id, auto=True, load=HEAVY, working=True) for id in "xyz"]
    assert grants(busy, Want(SIZE, 1, ("a",)))


def test_spread_takes_the_gpu_with_the_least_work_and_then_the_emptiest():
    resting = [lease(id, gpu="b", working=False) for id in "xyz"]
    want = Want(SIZE, 1, ("a", "b"))
    assert grants([*resting, lease("w", working=True)], want) == ["b"]
    assert grants([*resting, lease("w", working=False)], want) == ["a"]
    assert sorted(grants([lease("w", working=True)], want, how_many=3)) == ["a", "b", "b"]


@pytest.mark.parametrize(
    ("own", "theirs", "is_paused"),
    [(HEAVY, LIGHT, True), (LIGHT, None, True), (SHORT, LIGHT, True), (LIGHT, LIGHT, False)],
)
def test_only_jobs_that_are_known_to_be_light_run_together(own, theirs, is_paused):
    low, normal = lease("low", low=True, load=own), lease("n", 2, load=theirs, working=True)
    working = [Process(7, GiB, lease="n")]
    assert bool(load.pause_for(snapshot([low, normal]), low, working)) == is_paused
    assert bool(grants([normal], Want(SIZE, 1, ("a",), low=True, load=own))) != is_paused


def test_light_low_jobs_do_not_add_up_to_a_heavy_one():
    normal = lease("n", 2, load=LIGHT, working=True)
    lows = [lease(str(n), low=True, load=LIGHT, working=True, since=n) for n in range(8)]
    state, working = snapshot([normal, *lows]), [Process(7, GiB, lease="n")]
    assert [load.pause_for(state, low, working) is None for low in lows] == [True] * 4 + [False] * 4


@pytest.mark.parametrize(
    ("wanted", "parkable", "in_the_way"),
    [(20, "", ""), (45, "", "x"), (55, "", "xy"), (70, "", "xyz"), (55, "z", "xz"), (79, "", "")],
)
def test_a_waiter_may_need_the_room_of_several_low_jobs(wanted, parkable, in_the_way):
    def holding(id, gibibytes, **fields):
        return lease(id, **fields)._replace(parts={"a": Part(gibibytes * GiB)})

    offers = {id: Offer("now") for id in parkable}
    sizes = {"x": 21, "y": 13, "z": 14 if parkable else 12}
    lows = [holding(id, size, low=True, offer=offers.get(id)) for id, size in sizes.items()]
    want = Want(Size(nbytes=wanted * GiB), 1, ("a",))
    server = holding("server", 5, user=2, idle_since=0)
    state = snapshot([*lows, server], [Waiter("w", Holder(3, "user3", 3, True), want, 1, 1)])
    assert "".join(low.id for low in lows if load.is_in_a_waiters_way(state, low)) == in_the_way
