"""The pin, the cap and the probe, through the real pynvml."""

import pytest
from desk import GiB, Refused


def test_the_pin_reaches_a_driver_that_we_never_load(desk):
    job = desk.holder("0.5, devices=1")
    assert job("ctypes.WinDLL('kernel32').GetModuleHandleW('nvcuda.dll')") == 0
    assert job("start_cuda()") == 0
    assert job("from gpusession._caps import driver; driver.visible()") == ["02" + "0" * 30]
    job("dev.release()")
    with pytest.raises(Refused, match="ReselectionError"):
        job("acquire(0.5, devices=0)")


def test_a_loaded_driver_is_not_a_started_one(desk):
    job = desk.process()
    assert job("ctypes.CDLL('nvcuda.dll'); acquire(0.5, devices=1).index") == 1


def test_a_claim_after_cuda_has_started_is_refused(desk):
    with pytest.raises(Refused, match="ReselectionError"):
        desk.process()("start_cuda(); acquire(0.5)")


def test_the_cap_is_in_the_environment_until_the_release(desk):
    job = desk.process()
    before = job("dict(os.environ)")
    during = job("dev = acquire('4GiB'); dict(os.environ)")
    assert 0.3 < float(during["XLA_PYTHON_CLIENT_MEM_FRACTION"]) < 0.5
    assert 3 * GiB <= int(during["CUPY_GPU_MEMORY_LIMIT"]) < 4 * GiB
    assert job("dev.release(); dict(os.environ)") == before


def test_outsiders_count_though_nobody_is_named(desk):
    job = desk.process(STANDIN_USED_MIB="6000")
    with pytest.raises(Refused, match="AcquireTimeoutError"):
        job("acquire('4GiB', devices=0, timeout=0)")
    assert job("dev = acquire('4GiB'); dev.index") == 1
    assert job("dev.usage().current") is None
    assert "Windows" in job("dev.usage().note")


def test_the_desktop_does_not_block_a_whole_card(desk):
    job = desk.holder("devices=0, timeout=0", STANDIN_USED_MIB="700")
    assert 7 * GiB < job("dev.memory") < 8 * GiB


def test_a_simulation_hides_the_real_cards(desk):
    job = desk.holder("0.5", GPUSESSION_SIMULATE="4x24GiB")
    no_device = 100
    assert job("dev.device, dev.memory, start_cuda()") == ["cpu", 12 * GiB, no_device]
    assert job("dev.release(); os.getenv('CUDA_VISIBLE_DEVICES')") is None


def test_the_fallback_serves_where_there_is_no_driver(desk):
    job = desk.process()
    job(f"os.environ['WINDIR'] = {str(desk.folder)!r}")  # Where pynvml looks.
    with pytest.raises(Refused, match="NoGpuError"):
        job("acquire()")
    assert job("acquire(fallback='cpu').device") == "cpu"


def test_what_needs_linux_says_so(desk):
    job = desk.process()
    with pytest.raises(Refused, match=r"IncompatibleError.*only for Linux"):
        job("acquire(0.5, mps=True)")
    with pytest.raises(Refused, match=r"IncompatibleError.*Windows"):
        job("gpusession.Executor(0.5)")
    assert desk.leases() == []
