"""The order of service, with real processes."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from gpusession import AcquireTimeoutError
from testbed.lab import eventually, needs_root
from testbed.standin import GiB, Gpu


def service_order(holder, waiters):
    """Release one after another, and note who is served."""
    order, waiting = [], dict(waiters)
    while waiting:
        holder("dev.release()")
        name = eventually(lambda: next((n for n, w in waiting.items() if w.done()), None))
        holder = waiting.pop(name)
        holder.result()
        order.append(name)
    return order


def test_one_user_is_served_in_order(build):
    lab = build(1)
    holder = lab.holder()
    waiters = {
        name: lab.waiter(mem) for name, mem in zip("abcd", ["", "0.6", "", "0.9"], strict=True)
    }
    assert "number 3 in line" in waiters["c"].said
    assert [entry["pid"] for entry in lab.status()["queue"]] == [w.pid for w in waiters.values()]
    assert service_order(holder, waiters) == list("abcd")


def test_a_request_that_joins_the_line_during_a_grant_passes_nobody(build):
    lab = build(1)
    holder = lab.holder()
    first, second, late = lab.waiter(), lab.waiter(), lab.process()
    refused, go_on = lab.folder / "refused", lab.folder / "go-on"
    late.start(f"""
        from gpusession._claim.line import Line
        def slowly(*arguments, prepare=Line.__init__):
            open({str(refused)!r}, "w").close()
            while not os.path.exists({str(go_on)!r}):
                time.sleep(0.02)
            prepare(*arguments)
        Line.__init__ = slowly
        dev = acquire()
    """)
    eventually(refused.exists)
    holder("dev.release()")
    first.result()
    go_on.touch()
    eventually(lambda: "waiting for" in late.said)
    assert service_order(first, {"second": second, "late": late}) == ["second", "late"]


@needs_root
def test_users_take_turns_whatever_their_umask(build):
    lab = build(1)
    holder = lab.user(1004, umask=0o077)
    holder("dev = acquire()")
    names = ["a1", "a2", "a3", "a4", "b1", "b2", "c1"]
    users = {"a": (1001, 0o077), "b": (1002, 0o777), "c": (1003, 0o022)}
    waiters = {name: lab.user(*users[name[0]]).wait_in_line("dev = acquire()") for name in names}
    assert "number 2 in line" in waiters["b1"].said
    assert service_order(holder, waiters) == ["a1", "b1", "c1", "a2", "b2", "a3", "a4"]


@needs_root
def test_one_user_clears_away_anothers_dead_entry(build):
    lab = build(1)
    first = lab.user(1001, umask=0o077)
    first("acquire()")
    first.kill()
    lab.user(1002)("acquire(timeout=0).release()")
    assert lab.files() == []


def test_a_large_request_holds_back_only_the_nearest_gpu(build):
    lab = build(2)
    nearest = lab.holder("0.25, devices=[1]")
    lab.holder("0.5, devices=[0]")
    large = lab.waiter()
    assert [lab.holder("0.25, timeout=0")("dev.index") for _ in range(2)] == [0, 0]
    with pytest.raises(AcquireTimeoutError, match="GPU 1: kept for a request that is earlier"):
        lab.process()("acquire(0.25, timeout=0)")
    nearest.kill()
    assert large.result() == 1


def test_a_waiter_for_other_cards_is_passed_and_is_still_woken(build):
    lab = build(2)
    holders = [lab.holder(f"devices=[{gpu}]") for gpu in (0, 1)]
    first, second = lab.waiter("devices=[0]"), lab.waiter("devices=[1]")
    holders[1].kill()
    assert second.result() == 1
    holders[0].kill()
    assert first.result() == 0


def test_a_waiter_blocked_by_outsiders_alone_is_passed(build):
    lab = build(1)
    outsider, holder = lab.outsider(0, 8 * GiB), lab.holder("0.5")
    large, small = lab.waiter("0.9"), lab.waiter("0.5")
    holder.kill()
    assert small.result() == 0
    small.kill()
    outsider.kill()
    assert large.result() == 0


@pytest.mark.slow
def test_stopped_waiters_are_passed_and_keep_their_place(build):
    lab = build(1)
    holder = lab.holder()
    first, second, third, fourth = (lab.waiter() for _ in range(4))
    for waiter in (first, second):
        waiter.signal(signal.SIGSTOP)
    holder.kill()
    assert third.result() == 0
    assert [entry["stopped"] for entry in lab.status()["queue"]] == [True, True, False]
    second.signal(signal.SIGCONT)
    eventually(lambda: not lab.status()["queue"][1]["stopped"])
    assert service_order(third, {"second": second, "fourth": fourth}) == ["second", "fourth"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_what_a_waiter_held_back_is_free_when_it_leaves(build, ending):
    lab = build(1)
    lab.holder("0.5")
    large, small = lab.waiter(), lab.waiter("0.25")
    large.signal(ending)
    assert small.result() == 0


def test_a_waiter_speaks_once_and_again_only_when_there_is_news(build):
    lab = build(1)
    lab.holder("label='bert'")
    first, second = lab.waiter(), lab.waiter()
    assert not first.done(within=2.5)
    assert first.said.count("waiting for") == 1
    first.kill()
    eventually(lambda: "number 1 in line; held by" in second.said)


def test_in_a_terminal_the_message_changes_in_place(build):
    lab = build(1)
    holder = lab.holder()
    ahead = lab.waiter()
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", "import gpusession; gpusession.acquire()"]
    with subprocess.Popen(command, env=lab.env | {"TERM": "xterm"}, stderr=terminal) as job:
        os.close(terminal)
        shown = b""
        for leaver, words in ((None, b"number 2"), (ahead, b"number 1"), (holder, b" s\r\n")):
            if leaver:
                leaver.kill()
            while words not in shown:
                shown += os.read(screen, 4096)
        assert job.wait() == 0
    os.close(screen)
    update = shown[shown.index(b"\rgpusession: waiting") : shown.index(b"gpusession: got")]
    assert b"\n" not in update
    assert update.endswith(b"\r\x1b[K")


def test_several_gpus_come_together_and_without_deadlock(build):
    lab = build(3)
    holders = [lab.holder(f"devices=[{gpu}]") for gpu in range(3)]
    waiters = {
        "a": lab.waiter("count=2, devices=[0, 1]"),
        "b": lab.waiter("count=2, devices=[1, 0]"),
    }
    holders[0].kill()
    assert not waiters["a"].done(within=0.3)
    assert len(lab.leases()) == 2
    assert service_order(holders[1], waiters) == ["a", "b"]
    assert waiters["b"]("os.environ['CUDA_VISIBLE_DEVICES']") == "1,0"


@pytest.mark.parametrize(
    ("gpus", "chosen"),
    [
        ([Gpu(switch=0), Gpu(switch=0, nvlink=1), Gpu(), Gpu(nvlink=1)], [1, 3]),
        ([Gpu(), Gpu(switch=1), Gpu(), Gpu(switch=1)], [1, 3]),
        ([Gpu(name="a"), Gpu(name="b"), Gpu(name="c"), Gpu(name="b")], [1, 3]),
        ([Gpu(), Gpu(nvlink=0), Gpu(nvlink=1), Gpu(nvlink=0), *[Gpu(nvlink=1)] * 2], [2, 4, 5]),
    ],
)
def test_several_gpus_are_close_and_alike(build, gpus, chosen):
    assert build(*gpus).holder(f"count={len(chosen)}")("[gpu.index for gpu in dev.gpus]") == chosen


def test_policy_and_the_order_of_devices(build):
    lab = build(3)
    lab.holder("0.25, devices=[0]")
    lab.holder("0.5, devices=[1]")
    cases = {"0.2": 2, "0.2, policy='pack'": 1, "0.6, policy='pack'": 0, "0.2, devices=[1, 2]": 1}
    job = lab.process()
    for arguments, index in cases.items():
        assert job(f"with acquire({arguments}) as dev: pass\ndev.index") == index


def test_a_shrink_lets_a_waiter_in_but_only_as_far_as_memory_is_free(build):
    lab = build(1)
    holder = lab.holder("'20GiB'", uses=12 * GiB)
    medium = lab.waiter("'8GiB'")
    holder("dev.resize('2GiB')")
    assert medium.result() == 0
    another = lab.waiter("'8GiB'")
    holder("cuda.free(pointer)")
    assert another.result() == 0


def test_a_resize_passes_a_waiter_that_it_blocks_and_no_other(build):
    lab = build(1)
    grower = lab.holder("0.2")
    lab.holder("0.4")
    blocked = lab.waiter()
    grower("dev.resize(0.3)")
    blocked.kill()
    lab.waiter("0.5")
    with pytest.raises(AcquireTimeoutError, match="earlier in line"):
        grower("dev.resize(0.4)")
    grower("dev.resize(0.2)")


@pytest.mark.parametrize("pids", ["host", "hidden"])
@pytest.mark.parametrize("ending", ["release, then exit", "kill"])
@pytest.mark.slow
def test_memory_that_is_on_its_way_out_lets_nobody_pass_a_large_request(build, ending, pids):
    lab = build(1, linger=0.3, pids=pids)
    holders = [lab.holder("0.25", uses=4 * GiB) for _ in range(2)]
    large, small = lab.waiter(), lab.waiter("0.25")
    for holder in holders:
        if ending != "kill":
            holder("dev.release()")
            assert not small.done(within=0.5)
        holder.kill()
        assert not small.done(within=0.7)
    assert large.result() == 0


def test_a_waiter_outlasts_a_display_that_grows_for_a_while(build):
    lab = build(Gpu(display=GiB))
    holder, waiter = lab.holder("0.5"), lab.waiter("'20GiB'")
    lab.machine.set_display(0, 5 * GiB)
    holder.kill()
    assert not waiter.done(within=1.5)
    lab.machine.set_display(0, GiB)
    assert waiter.result() == 0
