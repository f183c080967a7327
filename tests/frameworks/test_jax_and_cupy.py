"""What the real JAX and CuPy can show without a GPU. Their allocators are run in `tests/gpu`."""

import pytest

from gpusession import IncompatibleError
from standin import GiB, Gpu, MiB

TOTAL = 24 * GiB - 256 * MiB
OPTIONS = "from jaxlib import xla_client; xla_client.generate_pjrt_gpu_plugin_options()"


@pytest.mark.parametrize("order", ["before", "after"])
def test_jax_reads_the_cap(build, order):
    job, steps = build(1).process(), ["import jax, cupy", "dev = acquire('8GiB')"]
    for step in steps if order == "before" else reversed(steps):
        job(step)
    options = job(OPTIONS)
    assert (int(options["memory_fraction"] * TOTAL), options["preallocate"]) == (7 * GiB, False)
    assert job("os.environ['CUPY_GPU_MEMORY_LIMIT']") == str(7 * GiB)
    assert not job("gpusession._host.driver.started()")
    assert job.said == ""


def test_jax_never_sees_both_of_its_variables(build):
    lab = build(1)
    before = lab.holder("'8GiB'", XLA_CLIENT_MEM_FRACTION="0.9")
    assert int(before(OPTIONS)["memory_fraction"] * TOTAL) == 7 * GiB
    after = lab.holder("'8GiB'")
    assert (
        after("os.environ['XLA_CLIENT_MEM_FRACTION'] = '0.1'\n" + OPTIONS)["memory_fraction"] == 0.1
    )


def test_lower_limits_of_the_users_are_kept(build):
    job = build(1).holder(
        "'8GiB'", XLA_PYTHON_CLIENT_MEM_FRACTION=".1", CUPY_GPU_MEMORY_LIMIT="10%"
    )
    assert job(OPTIONS)["memory_fraction"] == 0.1
    assert job("os.environ['CUPY_GPU_MEMORY_LIMIT']") == str(TOTAL // 10)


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
    for lab, words in ((build(Gpu(capability=(7, 0))), "7.0"), (build(1, cuda=12040), "580")):
        with pytest.raises(IncompatibleError, match=f"(?s)CUDA 13.*{words}"):
            lab.holder(f"backend={backend!r}")


def test_the_architectures_read_from_pytorchs_files_are_those_that_it_reports(build):
    read, reported = build(1).process()("""
        import torch
        from gpusession._adapters.caps import read_build
        found = read_build("torch", torch.__file__)
        listed = [f"sm_{a}" for a in found["binaries"]] + [f"compute_{a}" for a in found["ptx"]]
        listed, torch._C._cuda_getArchFlags().split()
    """)
    assert read == reported
