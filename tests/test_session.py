"""Admission and waiting, with real processes on the stand-in driver."""

import signal

import pytest

from gpusession import AcquireTimeoutError, InvalidRequestError, NoGpuError
from testbed.lab import eventually
from testbed.standin import GiB, Gpu, MiB

OFFER = 24 * GiB - 256 * MiB


def refused(lab, arguments, **settings):
    with pytest.raises(AcquireTimeoutError) as caught:
        lab.process(**settings)(f"acquire({arguments}, timeout=0)")
    return caught.value


def test_a_session_describes_its_gpu_and_shows_in_status(build):
    lab = build(2)
    job = lab.holder("0.25, devices=[1], label='bert'", uses=GiB)
    described = job("dev.index, dev.uuid, dev.name, dev.memory, dev.device, dev.simulated")
    assert described == (1, lab.machine.uuids[1], "Stand-in RTX", OFFER // 4, "cuda:0", False)
    assert job("current() is dev and dev.gpus[0].uuid == dev.uuid")
    assert list(lab.machine.processes(1)) == [job.pid]
    idle, gpu = lab.status()["gpus"]
    assert (idle["available"], gpu["available"]) == (OFFER, OFFER * 3 // 4)
    [lease] = gpu["leases"]
    assert (lease["pid"], lease["label"], lease["memory"]) == (job.pid, "bert", OFFER // 4)


def test_shares_that_add_up_to_one_fit_and_no_more(build):
    lab = build(Gpu(display=GiB))
    jobs = [lab.holder(f"{share}, timeout=0") for share in (0.1, 0.2, 0.3, 0.4)]
    assert OFFER - GiB - 4 * MiB <= sum(job("dev.memory") for job in jobs) <= OFFER - GiB
    assert [reason.cause for reason in refused(lab, "'1GiB'").reasons] == ["full"]


def test_a_share_shrinks_for_a_stray_context_but_a_size_does_not(build):
    lab = build(1)
    lab.outsider(0, 0)
    for _ in range(3):
        lab.holder("0.25")
    refused(lab, OFFER // 4)
    refused(lab, "0.26")
    assert lab.holder("0.25, timeout=0")("dev.memory") == OFFER // 4 - 500 * MiB


def test_outsiders_count(build):
    lab = build(2)
    outsider = lab.outsider(0, 20 * GiB)
    assert lab.holder("0.5")("dev.index") == 1
    waiter = lab.waiter("0.75")
    outsider.kill()
    assert waiter.result() == 0


def test_a_lease_counts_as_the_larger_of_its_budget_and_its_use(build):
    lab = build(1)
    job = lab.holder("'8GiB'", uses=4 * GiB)
    assert lab.status()["gpus"][0]["available"] == OFFER - 8 * GiB
    job("cuda.alloc(8 * GiB)")
    assert lab.status()["gpus"][0]["available"] == OFFER - 12 * GiB - 500 * MiB
    assert job("dev.usage().current") == 12 * GiB + 500 * MiB


def test_a_whole_gpu_is_shared_with_nobody(build):
    lab = build(3)
    lab.outsider(0, 0)
    lab.holder("0.1, devices=[1]")
    assert lab.holder()("dev.index, dev.memory") == (2, OFFER)
    assert [r.cause for r in refused(lab, "None").reasons] == ["in_use", "in_use", "taken_whole"]
    refused(lab, "0.1, devices=[2]")


def test_an_exclusive_card_takes_one_process_and_a_prohibited_one_none(build):
    lab = build(Gpu(mode="prohibited"), Gpu(mode="exclusive"), Gpu(mode="exclusive"))
    lab.outsider(1, 0)
    assert lab.holder("0.1", uses=0)("dev.index") == 2
    assert [r.cause for r in refused(lab, "0.1").reasons] == ["prohibited", *["exclusive"] * 2]
    with pytest.raises(NoGpuError, match="PROHIBITED"):
        lab.process()("acquire(0.1, devices=[0])")
    assert lab.machine.refusals == 0


@pytest.mark.parametrize("ending", ["dev.release()", "with dev: pass", "kill"])
def test_a_waiter_says_for_whom_it_waits_and_follows(build, ending):
    lab = build(1, linger=0.15)
    holder = lab.holder("0.6, label='bert'", uses=12 * GiB if ending == "kill" else None)
    waiter = lab.waiter("0.6")
    assert f'"bert" (pid {holder.pid})' in waiter.said
    holder.kill() if ending == "kill" else holder(ending)
    assert waiter.result() == 0
    waiter("cuda.context(); cuda.alloc(dev.memory - 500 * MiB)")
    assert [lease["pid"] for lease in lab.leases()] == [waiter.pid]


def test_dropping_the_reference_keeps_the_lease(build):
    lab = build(1)
    assert lab.holder("0.5")("del dev; import gc; gc.collect(); current().memory") == OFFER // 2
    assert len(lab.leases()) == 1


@pytest.mark.parametrize("ending", ["timeout", "interrupt"])
def test_a_wait_that_ends_badly_leaves_nothing(build, ending):
    lab = build(1)
    lab.holder()
    files, job = lab.files(), lab.process()
    state = "dict(os.environ), len(sys.meta_path), threading.active_count(), current()"
    job("import pynvml; gpusession.Session")
    before, descriptors = job(state), job("len(os.listdir('/proc/self/fd'))")
    if ending == "timeout":
        job.start("acquire(0.5, timeout=1)")  # The wait may be over before we have seen it.
    else:
        job.wait_in_line("acquire(0.5)").signal(signal.SIGINT)
    with pytest.raises(AcquireTimeoutError if ending == "timeout" else KeyboardInterrupt):
        job.result()
    assert "waiting for" in job.said
    assert job(state) == before
    assert lab.files() == files
    # The stand-in keeps its state file open.
    assert job("len(os.listdir('/proc/self/fd'))") <= descriptors + 2


@pytest.mark.parametrize(
    ("options", "arguments", "kind", "words"),
    [
        ({"init_error": 9}, "", NoGpuError, "kernel module is not loaded"),
        ({"init_error": 18}, "", NoGpuError, "version mismatch"),
        ({"init_error": 18}, "fallback='cpu'", NoGpuError, "reboot"),
        ({}, "'30GiB'", NoGpuError, r"(?s)never give 30.0 GiB.*only 23.8 GiB"),
        ({}, "count=3", NoGpuError, "never give 3 whole GPUs"),
        ({}, "0.01", InvalidRequestError, "context alone"),
        ({}, "devices=[5]", InvalidRequestError, r"5 does not name.*It has 0 \(GPU-"),
        ({}, "devices='GPU-0000'", InvalidRequestError, "GPU-0000"),
        ({}, "backend='cupy'", InvalidRequestError, "not installed"),
    ],
)
def test_what_can_never_work_fails_without_waiting(build, options, arguments, kind, words):
    lab = build(2, **options)
    job = lab.process()
    with pytest.raises(kind, match=words):
        job(f"sys.modules['cupy'] = None; acquire({arguments})")
    assert job.said == ""
    assert lab.files() == []


@pytest.fixture
def no_driver(build):
    """NVML's library is there but cannot be loaded, whatever this machine has."""
    lab = build(0)
    (lab.folder / "libnvidia-ml.so.1").write_text("not a library")
    return lab.process(LD_LIBRARY_PATH=str(lab.folder))


def test_no_driver_has_its_own_message(no_driver):
    with pytest.raises(NoGpuError, match=r"No NVIDIA driver.*--gpus all.*fallback='cpu'"):
        no_driver("acquire(0.3)")


def test_the_cpu_fallback_says_so(no_driver):
    described = "dev = acquire(0.3, fallback='cpu'); dev.device, dev.index, dev.memory, dev.gpus"
    assert no_driver(described) == ("cpu", None, None, ())
    assert "running on the CPU" in no_driver.said
    assert no_driver("dev.release(); current()") is None


def test_the_cpu_fallback_is_not_for_a_busy_machine(build):
    lab = build(1)
    lab.holder()
    refused(lab, "0.3, fallback='cpu'")
    assert lab.holder("fallback='cpu'", CUDA_VISIBLE_DEVICES="")("dev.device") == "cpu"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("GPUSESSION_DIR", "relative/ledger"),
        *(("GPUSESSION_SIMULATE", value) for value in ("1", "4x", "0x24GiB", "4x24", "4x1MiB")),
    ],
)
def test_bad_settings_are_named(build, name, value):
    with pytest.raises(InvalidRequestError, match=f"{name}='{value}'"):
        build(1).process(**{name: value})("acquire(0.3)")


OPTIONAL = [
    f"nvmlDeviceGet{name}"
    for name in (
        "MemoryInfo_v2",
        "ComputeRunningProcesses_v3",
        "GraphicsRunningProcesses_v3",
        "GraphicsRunningProcesses_v2",
        "ComputeMode",
        "CudaComputeCapability",
        "DisplayActive",
        "MigMode",
        "Name",
        "P2PStatus",
        "PciInfo_v3",
        "TopologyCommonAncestor",
    )
]


@pytest.mark.parametrize("how", ["missing", "unsupported"])
def test_optional_nvml_calls_do_not_stop_a_claim(build, how):
    lab = build(3, **{how: OPTIONAL})
    lab.outsider(0, 4 * GiB)
    job = lab.holder("count=2, timeout=0", uses=GiB)
    assert job("[(gpu.index, gpu.memory) for gpu in dev.gpus]") == [(1, OFFER), (2, OFFER)]
    assert list(lab.machine.processes(1)) == [job.pid]


def test_an_idle_context_is_counted_but_does_not_block_a_whole_gpu(build):
    lab = build(1)
    first = lab.holder("0.5", uses=0)
    first("dev.release()")
    eventually(lambda: lab.status()["gpus"][0]["outsiders"])
    second = lab.holder("timeout=0")
    assert second("dev.memory") == OFFER - 500 * MiB
    second("dev.release()")
    first("cuda.alloc(4 * GiB)")
    refused(lab, "None")


def test_a_released_process_without_a_context_does_not_block_an_exclusive_card(build):
    lab = build(Gpu(mode="exclusive"))
    lab.holder()("cuda.init(); dev.release()")
    assert lab.holder("timeout=0")("dev.index") == 0


def test_an_idle_context_blocks_an_exclusive_card_for_all_but_its_owner(build):
    lab = build(Gpu(mode="exclusive"))
    first = lab.holder("0.5", uses=0)
    first("dev.release()")
    refused(lab, "0.1")
    assert first("acquire(timeout=0).memory") == OFFER
