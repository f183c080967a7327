"""What the real JAX and CuPy can show without a GPU. `tests/real_gpu` runs their pools."""

import pytest

from gpusession import IncompatibleError
from testbed.standin import Gpu


@pytest.mark.parametrize("order", ["before", "after"])
def test_importing_them_does_not_start_cuda(build, order):
    job, steps = build(1).process(), ["import jax, cupy", "dev = acquire('8GiB')"]
    for step in steps if order == "before" else reversed(steps):
        job(step)
    assert not job("gpusession._caps.driver.started()")
    assert job.said == ""


def test_release_gives_cupy_its_allocator_back(build):
    job = build(1).holder("'8GiB'")
    assert job(
        "import cupy; dev.release()\n"
        "cupy.cuda.get_allocator() == cupy.get_default_memory_pool().malloc"
    )


def test_cupy_with_another_allocator_is_reported(build):
    job = build(1).process()
    job("import cupy; cupy.cuda.set_allocator(None); acquire('8GiB')")
    assert "CuPy is not held to the budget" in job.said


def test_a_simulated_session_runs_on_the_cpu(build):
    job = build(1).holder("0.5", GPUSESSION_SIMULATE="1x8GiB")
    assert job("dev.jax.platform, dev.torch.type") == ("cpu", "cpu")
    with pytest.raises(IncompatibleError, match="NumPy"):
        job("dev.cupy")


@pytest.mark.parametrize("backend", ["torch", "cupy"])
def test_a_cuda_13_wheel_is_refused_on_an_old_card_and_an_old_driver(build, backend):
    for lab, detail in ((build(Gpu(capability=(7, 0))), "7.0"), (build(1, cuda=12040), "580")):
        with pytest.raises(IncompatibleError, match=f"(?s)CUDA 13.*{detail}"):
            lab.holder(f"backend={backend!r}")


def test_the_architectures_read_from_pytorchs_files_are_those_that_it_reports(build):
    read, reported = build(1).process()("""
        import torch
        from gpusession._caps.caps import read_build
        found = read_build("torch", torch.__file__)
        listed = [f"sm_{a}" for a in found["binaries"]] + [f"compute_{a}" for a in found["ptx"]]
        listed, torch._C._cuda_getArchFlags().split()
    """)
    assert read == reported
