"""Machines that have broken other tools."""

import psutil
import pytest

from gpusession import AcquireTimeoutError, NoGpuError
from gpusession._gpu import facts
from testbed.lab import CONTAINER, needs_namespaces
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


def test_a_gpu_with_unified_memory_leaves_the_host_a_reserve(build):
    offered = build(Gpu(unified=True)).holder()("dev.memory")
    assert offered <= psutil.virtual_memory().total - GiB
    assert facts.system_memory(120 * GiB, available=100 * GiB) == (120 * GiB, 8 * GiB, 20 * GiB)
    assert facts.system_memory(8 * GiB, available=GiB // 2) == (8 * GiB, GiB, 7 * GiB)


def test_file_cache_in_a_gpus_memory_is_not_use(build):
    lab = build(Gpu(file_cache=3 * GiB))
    assert lab.process()("with acquire(timeout=0) as dev: size = dev.memory\nsize") == OFFER
    lab.outsider(0, 8 * GiB)
    with pytest.raises(AcquireTimeoutError):
        lab.holder("'16GiB', timeout=0")
    assert lab.holder("'15GiB', timeout=0")("dev.memory") == 15 * GiB


@pytest.mark.parametrize("pids", ["host", "hidden"])
def test_only_what_linux_calls_file_cache_is_taken_to_be_free(build, pids):
    lab = build(Gpu(file_cache=3 * GiB), pids=pids, linger=60)
    (node := lab.folder / "sys/devices/system/node/node1000").mkdir(parents=True)
    lines = ["Active(anon): 7 kB", "Active(file):     1048576 kB", "Inactive(file): 2097152 kB"]
    (node / "meminfo").write_text("".join(f"Node 1000 {line}\n" for line in lines))
    job = lab.process()
    job(f"""
        import functools, pathlib
        from gpusession._os import ram
        ram.file_cache = functools.partial(ram.file_cache, root=pathlib.Path({str(lab.folder)!r}))
    """)
    assert job("with acquire(timeout=0) as dev: size = dev.memory\nsize") == OFFER
    lab.outsider(0, 8 * GiB).kill()  # The driver has yet to free its memory.
    with pytest.raises(AcquireTimeoutError):
        job("acquire('16GiB', timeout=0)")
    assert job("acquire('15GiB', timeout=0).memory") == 15 * GiB


@needs_namespaces
def test_in_a_container_that_cannot_ask_linux_the_file_cache_counts_as_use(build):
    with pytest.raises(AcquireTimeoutError):
        build(Gpu(file_cache=3 * GiB), pids="hidden").holder("'22GiB', timeout=0", prefix=CONTAINER)


def test_a_jetson_stays_visible(build):
    lab = build(Gpu(jetson=True, unified=True))
    job = lab.holder("0.2", uses=0)
    assert job("os.environ['CUDA_VISIBLE_DEVICES'], len(cuda.visible())") == ("0", 1)
    assert job("dev.release(); acquire(0.1).index") == 0
