"""``mem="auto"`` where the size that it would like is not free, and sizes such as ``"8G+"``."""

import pytest

from gpusession import InvalidRequestError, NoGpuError
from gpusession._core.request import parse_request
from gpusession._core.sizes import Size
from testbed.lab import eventually
from testbed.standin import GiB, MiB

from .test_auto import IMPORT, JOB, fitting, run

#: What a card of 24 GiB has beside the driver's reserve.
CARD = 24 * GiB - 256 * MiB


def budgets(lab):
    return [job["memory"] for job in lab.history() if job["kind"] != "session"]


def test_a_new_job_takes_the_largest_room_beside_servers(build):
    lab = build(2)
    lab.outsider(0, 9 * GiB)
    lab.colleague("'4GiB', devices=1")
    done = run(lab, *JOB, 1)
    assert "the largest room that is free" in done.stderr
    assert budgets(lab) == [CARD - 4 * GiB]


def test_a_new_job_waits_for_a_quarter_of_a_card_and_no_more(build):
    lab = build(1)
    lab.colleague("'10GiB'")
    second = lab.colleague("'10GiB'")
    caller = lab.process()
    caller.wait_in_line(IMPORT + "gpusession.Executor('auto').submit(need, 1).result()")
    assert "waiting for 5.9 GiB" in caller.said
    second.kill()
    caller.result()
    assert budgets(lab) == [CARD - 10 * GiB]


def test_the_memory_of_a_job_that_has_just_died_does_not_make_the_next_room_smaller(build):
    lab = build(1, linger=0.7)
    holder = lab.colleague(uses=8 * GiB)
    lab.submit("--mem", "auto", *JOB, 1)
    eventually(lambda: lab.status()["queue"])
    holder.kill()
    eventually(lambda: lab.states() == {1: "done"})
    assert budgets(lab) == [CARD]


def test_acquire_waits_for_working_leases_but_not_for_an_outsider(build):
    lab = build(1)
    lab.outsider(0, GiB)
    colleague = lab.colleague("'4GiB'")
    job = lab.waiter("'auto'")
    assert "waiting for a whole GPU" in job.said
    colleague.kill()
    job.result()
    assert job("dev.memory") == CARD - GiB - 500 * MiB


@pytest.mark.slow
def test_a_retry_takes_less_than_twice_as_much_and_at_last_names_who_is_in_the_way(build):
    lab = build(1)
    assert lab.command("run", "--mem", "9G", "--label", "job", *JOB, 7).returncode == 0
    lab.colleague("'10GiB', label='server'")
    assert run(lab, *JOB, 10).returncode == 0
    assert budgets(lab)[1] == CARD - 10 * GiB
    caller = lab.process()
    caller.wait_in_line(
        IMPORT + "gpusession.Executor('auto', label='job').submit(need, 20).result()"
    )
    assert '"server"' in caller.said


@pytest.mark.slow
def test_a_job_that_has_succeeded_in_all_the_room_there_is_starts_there_again(build):
    lab = build(1)
    lab.outsider(0, GiB)
    for _ in range(2):
        done = lab.command("run", "--mem", "auto", "--timeout", "5", *JOB, 20.5)
        assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_job_that_fits_no_card_does_not_make_the_next_ones_large(build):
    lab = build(1)
    for need in (1, 50, 1.1):
        run(lab, *JOB, need)
    assert budgets(lab)[2] == fitting(1)


@pytest.mark.slow
def test_a_size_with_a_plus_is_where_auto_starts_and_its_floor(build):
    lab = build(1)
    lines = "".join(f"{' '.join(JOB)} {need}\n" for need in (1, 1, 9))
    lab.submit("--mem", "8G+", "--max-running", 1, "--file", "-", stdin=lines)
    eventually(lambda: list(lab.states().values()) == ["done"] * 3)
    assert budgets(lab) == [8 * GiB, 8 * GiB, 16 * GiB]


def test_a_floor_that_no_card_has_is_refused_at_once(build):
    lab = build(1)
    assert "can never give 30.0 GiB" in lab.command("submit", "--mem", "30G+", "true").stderr
    with pytest.raises(NoGpuError, match=r"can never give 30\.0 GiB"):
        lab.holder("'30G+'")


@pytest.mark.parametrize(
    ("mem", "floor"), [(" 8 GiB +", Size(nbytes=8 * GiB)), ("30%+", Size(share=0.3))]
)
def test_how_a_floor_is_written(mem, floor):
    request = parse_request(mem)
    assert request.auto
    assert request.floor == floor


@pytest.mark.parametrize("mem", ["+", "auto+", "8+", "8G++", "1M+"])
def test_a_floor_that_is_no_size_is_refused(mem):
    with pytest.raises(InvalidRequestError, match="mem="):
        parse_request(mem)
