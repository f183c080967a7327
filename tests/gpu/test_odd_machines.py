"""Machines that have broken other tools."""

import psutil
import pytest

from gpusession import AcquireTimeoutError, NoGpuError
from testbed.standin import GiB, Gpu, MiB

OFFER = 24 * GiB - 256 * MiB


@pytest.mark.parametrize(
    "options", [{}, {"pids": "hidden"}, {"process_memory": False}, {"process_list": False}]
)
def test_a_desktop_card_can_be_claimed_whole(build, options):
    assert build(Gpu(display=GiB), **options).holder("timeout=0")("dev.memory") == OFFER - GiB


def test_a_growing_display_does_not_lock_out_the_fourth_quarter(build):
    lab = build(Gpu(display=GiB))
    for _ in range(3):
        lab.holder("0.25")
    lab.machine.set_display(0, GiB + 600 * MiB)
    assert lab.holder("0.25, timeout=0")("dev.memory") == (OFFER - GiB) // 4 - 600 * MiB


def test_a_lost_gpu_does_not_hide_the_others(build):
    lab = build(Gpu(), Gpu(lost=True), Gpu())
    job = lab.holder("devices=[2]", uses=0)
    assert list(lab.machine.processes(2)) == [job.pid]
    assert [gpu["fault"] is None for gpu in lab.status()["gpus"]] == [True, False, True]
    assert lab.status()["gpus"][1]["used"] is None
    with pytest.raises(NoGpuError, match="GPU is lost"):
        lab.process()("acquire(devices=[1])")


def test_a_waiter_whose_gpu_is_lost_stops_waiting(build):
    lab = build(2)
    lab.holder("devices=[1]")
    waiter = lab.waiter("devices=[1]")
    lab.machine.lose(1)
    with pytest.raises(NoGpuError, match="does not answer"):
        waiter.result()


def test_unified_memory_is_the_systems(build):
    lab = build(Gpu(unified=True))
    system = psutil.virtual_memory()
    whole = lab.holder("timeout=0")
    with pytest.raises(AcquireTimeoutError):
        lab.process()("acquire(0.4, timeout=0)")
    whole.kill()
    halves = [lab.holder("0.4, timeout=0")("dev.memory") for _ in range(2)]
    assert all(0.3 * system.available < budget <= 0.4 * system.total for budget in halves)
    with pytest.raises(AcquireTimeoutError):
        lab.process()("acquire(0.4, timeout=0)")


def test_mig_slices_are_devices(build):
    lab = build(Gpu(80 * GiB, mig=(10 * GiB, 40 * GiB)), Gpu())
    small, large = lab.machine.slices(0)
    job = lab.holder("'30GiB'", uses=GiB)
    assert job("dev.index, dev.uuid, os.environ['CUDA_VISIBLE_DEVICES']") == (0, large, large)
    assert list(lab.machine.processes(large)) == [job.pid]
    assert lab.holder("devices=[0]")("dev.uuid, dev.memory") == (small, 10 * GiB)
    assert lab.holder("0.2", CUDA_VISIBLE_DEVICES=large)("dev.uuid") == large
    assert lab.holder("devices=[1]", uses=0).pid in lab.machine.processes(1)
    with pytest.raises(NoGpuError, match="one MIG slice"):
        lab.process()("acquire(0.1, count=2)")


def test_a_size_in_bytes_finds_the_model_that_can_hold_it(build):
    lab = build(Gpu(8 * GiB, "small", speed=1), Gpu(48 * GiB, "large"))
    assert [lab.holder("'20GiB'")("dev.name, dev.memory") for _ in range(2)] == [
        ("large", 20 * GiB)
    ] * 2
