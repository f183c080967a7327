"""The cap reaches a real framework. JAX stands for them all here, since it is the lightest.

Its CUDA plug-in cannot run on the stand-in driver, so these tests read the options with which JAX
asks for its GPU client. The allocators themselves are run by the heavier sessions.
"""

import sys

import pytest

from testbed.standin import GiB, Gpu, MiB

TOTAL = 24 * GiB - 256 * MiB
OPTIONS = "from jaxlib import xla_client; xla_client.generate_pjrt_gpu_plugin_options()"
#: The script asks for 90% of the card, so only a hook inside JAX can hold it to the budget.
POOL_LIMIT = f"""
import os
os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.9"
import jax
from jaxlib import xla_client
xla_client._xla.get_c_api_client = lambda plugin, options, *others: options
options = xla_client.make_c_api_client("cuda", xla_client.generate_pjrt_gpu_plugin_options())
(limit := int(options["memory_fraction"] * {TOTAL}))
"""


@pytest.mark.parametrize("order", ["before", "after"])
def test_the_cap_is_applied_whenever_the_framework_is_imported(build, order):
    job, steps = build(1).process(), ["import jax", "dev = acquire('8GiB')"]
    for step in steps if order == "before" else reversed(steps):
        job(step)
    assert job(POOL_LIMIT) == 7 * GiB
    assert job.said == ""


def test_a_resize_moves_the_cap_and_a_release_lifts_it(build):
    job = build(1).holder("'8GiB'")
    assert job("import jax; dev.resize('4GiB')" + POOL_LIMIT) == 3 * GiB
    job = build(1).holder("'8GiB'")
    assert job("import jax; dev.release()" + POOL_LIMIT) == int(0.9 * TOTAL)


def test_a_child_that_knows_nothing_of_gpusession_is_capped(build):
    script = POOL_LIMIT + "print(limit)"
    done = build(1).command("run", "--mem", "8G", "--", sys.executable, "-c", script)
    assert done.stdout == f"{7 * GiB}\n"


def test_the_variables_cap_a_framework_that_runs_none_of_our_code(build):
    job = build(1).holder("'8GiB'")
    options = job(OPTIONS)
    assert int(options["memory_fraction"] * TOTAL) == 7 * GiB
    assert options["preallocate"] is False
    assert job("os.environ['CUPY_GPU_MEMORY_LIMIT']") == str(7 * GiB)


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


def test_unified_memory_voids_the_cap_of_a_share_and_that_is_said(build):
    job = build(1).holder("'8GiB'", TF_FORCE_UNIFIED_MEMORY="1")
    job(POOL_LIMIT)
    assert "JAX is not held to the budget: with TF_FORCE_UNIFIED_MEMORY" in job.said


def test_on_a_whole_gpu_a_fraction_of_the_hosts_memory_is_kept(build):
    job = build(1).holder(TF_FORCE_UNIFIED_MEMORY="1", XLA_PYTHON_CLIENT_MEM_FRACTION="4.0")
    assert job(OPTIONS)["memory_fraction"] == 4
    assert job(POOL_LIMIT.replace('"0.9"', '"4.0"')) == 4 * TOTAL
    assert job.said == ""


def test_the_fraction_is_of_the_total_that_cuda_counts(build):
    lab = build(Gpu(8 * GiB, borrowed=16 * GiB))
    done = lab.command("run", "--mem", "4G", sys.executable, "-c", POOL_LIMIT + "print(limit)")
    assert done.stdout == f"{3 * GiB}\n"
