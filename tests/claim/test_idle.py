"""A lease that runs nothing is shown as idle, its holder is told, and it holds no card back."""

import signal
import sys

import pytest

from gpusession import AcquireTimeoutError, InvalidRequestError
from testbed.lab import eventually
from testbed.standin import GiB

SOON = {"GPUSESSION_IDLE": "1s"}
START = "cuda.context(); pointer = cuda.alloc(MiB)\n"
KEEP_WORKING = START + "while True: cuda.work(pointer); time.sleep(0.1)"


def idle(lab):
    return {lease["label"] for lease in lab.leases() if lease["idle_seconds"] is not None}


@pytest.mark.slow
def test_a_forgotten_notebook_does_not_let_its_waiter_freeze_the_machine(build):
    lab = build(2)
    large, early = lab.process(), lab.process()
    for process in (large, early):  # Both have to ask before the lease falls idle.
        process("status()")
    forgotten = lab.holder("'2GiB', devices=[0], label='old'", uses=GiB // 2, **SOON)
    large.wait_in_line("acquire(count=2, label='large').index")
    with pytest.raises(AcquireTimeoutError, match="earlier in line"):
        early("acquire('4GiB', timeout=0)")
    small = lab.holder("'4GiB'")

    lease = lab.leases()[0]
    assert (lease["idle_seconds"] > 1, lease["blocks"]) == (True, [large.pid])
    assert f"s; blocks pid {large.pid}" in lab.command("status").stdout
    eventually(lambda: "has been idle" in forgotten.said)
    assert f'"large" (pid {large.pid}) waiting' in forgotten.said

    forgotten("time.sleep(1.2)")
    assert forgotten.said.count("idle") == 1
    forgotten.kill()
    with pytest.raises(AcquireTimeoutError, match="earlier in line"):
        lab.holder("'4GiB', timeout=0")
    small.kill()
    assert large.result() == 0


@pytest.mark.slow
def test_work_anywhere_under_a_lease_keeps_it_busy_and_makes_it_busy_again(build):
    lab = build(1)
    run = sys.executable, "-m", "gpusession", "run", "--mem", "2G", "--label"
    lab.holder("'2GiB', label='busy'", **SOON).start(KEEP_WORKING)
    lab.process(prefix=(*run, "busy child", "--"), **SOON).start(KEEP_WORKING)
    unwatched = lab.process(prefix=(*run, "wrapper killed", "--"), **SOON)
    unwatched(START)
    eventually(lambda: unwatched.pid not in [lease["pid"] for lease in lab.leases()])
    unwatched.kill()
    lab.process(prefix=(*run, "idle child", "--"), **SOON)(START)
    lab.holder("'2GiB', label='stopped'", **SOON).signal(signal.SIGSTOP)
    lab.holder("'2GiB', label='patient'")
    resting = lab.holder("'2GiB', label='resting'", uses=GiB, **SOON)

    eventually(lambda: "resting" in idle(lab))
    eventually(lambda: idle(lab) == {"idle child", "stopped", "resting"})
    resting("cuda.work(pointer)")
    eventually(lambda: idle(lab) == {"idle child", "stopped"})


@pytest.mark.slow
def test_beside_a_busy_neighbour_a_process_that_uses_the_cpu_may_be_working_unseen(build):
    lab = build(2)
    lab.holder("'2GiB', devices=0, label='neighbour'").start(KEEP_WORKING)
    for gpu in (0, 1):
        job = lab.holder(f"'2GiB', devices={gpu}, label='on {gpu}'", uses=GiB, **SOON)
        job.start("while True: sum(range(10**6)); time.sleep(0.1)")
    lab.holder("'2GiB', devices=0, label='resting'", uses=GiB, **SOON)
    eventually(lambda: idle(lab) == {"on 1", "resting"})


@pytest.mark.slow
def test_the_last_user_of_a_quiet_gpu_falls_idle(build):
    lab = build(1)
    lab.holder("'2GiB', label='last'", uses=GiB, **SOON)("cuda.work(pointer)")
    eventually(lambda: idle(lab) == {"last"})


@pytest.mark.slow
def test_where_work_cannot_be_measured_a_lease_is_busy(build):
    labs = [build(1, pids="hidden"), build(1, unsupported=["nvmlDeviceGetProcessUtilization"])]
    labs += [build(1)]
    for lab in labs:
        lab.holder("0.5, label='quiet'", uses=GiB, **SOON)
    eventually(lambda: idle(labs[-1]))
    assert [idle(lab) for lab in labs[:-1]] == [set(), set()]


def test_a_bad_setting_is_refused(build):
    with pytest.raises(InvalidRequestError, match="GPUSESSION_IDLE='soon' is not a length of time"):
        build(1).holder(GPUSESSION_IDLE="soon")


@pytest.mark.slow
def test_time_in_the_queue_is_not_idle_time(build):
    lab = build(1)
    holder, waiter = lab.holder(**SOON), lab.waiter(**SOON)
    eventually(lambda: "has been idle" in holder.said)
    holder.kill()
    waiter.result()
    waiter("time.sleep(1.3)")
    assert "has been idle" not in waiter.said
