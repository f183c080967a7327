"""The environments that Ray, Spark and container platforms document."""

import json
import subprocess

import pytest

from gpusession import NoGpuError
from testbed.standin import GiB, Gpu

MPS_LIMIT = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
ALL = "[gpu.index for gpu in dev.gpus]"


def test_rays_list(build):
    """Ray lists a worker's GPUs in CUDA_VISIBLE_DEVICES, which is empty if it asked for none."""
    lab = build(4)
    assert {lab.holder("0.25", CUDA_VISIBLE_DEVICES="2")("dev.index") for _ in range(4)} == {2}
    with pytest.raises(NoGpuError, match="hides every GPU"):
        lab.holder(CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize(
    ("cards", "value", "given"),
    [
        (4, "{3},{1}", [1, 3]),
        (4, "1,3", [1, 3]),
        (2, "1,3", [0, 1]),
        (2, "void", [0, 1]),
        (2, "all", [0, 1]),
    ],
)
def test_a_containers_list(build, cards, value, given):
    lab = build(cards)
    job = lab.process(NVIDIA_VISIBLE_DEVICES=value.format(*lab.machine.uuids))
    assert job(f"dev = acquire(count=2); {ALL}") == given


def test_the_discovery_script_lists_the_usable_gpus(build):
    lab = build(Gpu(), Gpu(mode="prohibited"), Gpu(lost=True), Gpu())
    script = lab.folder / "discover"
    script.write_text(lab.command("spark-discover", "--script").stdout)
    script.chmod(0o755)
    found = json.loads(subprocess.check_output([script], env=lab.env))
    assert found == {"name": "gpu", "addresses": lab.machine.uuids[::3]}
    script.write_text(lab.command("spark-discover", "--script", "--indices").stdout)
    assert json.loads(subprocess.check_output([script], env=lab.env))["addresses"] == ["0", "3"]


def test_mig_slices_have_no_indices_to_give(build):
    done = build(Gpu(mig=(10 * GiB, 10 * GiB))).command("spark-discover", "--indices")
    assert done.returncode == 2
    assert done.stdout == ""
    assert "no index" in done.stderr


@pytest.mark.parametrize("value", ["none", "7", "GPU-deadbeef"])
def test_a_containers_list_that_names_nothing_gives_nothing(build, value):
    with pytest.raises(NoGpuError, match="NVIDIA_VISIBLE_DEVICES"):
        build(3).holder(NVIDIA_VISIBLE_DEVICES=value)


@pytest.mark.parametrize("value", ["0=6144M", "0=6.0G", " 0 = 6gb ,", "{0}=6144MB"])
def test_a_platforms_mps_limit_is_the_most_that_is_granted(build, value):
    lab = build(1)
    job = lab.process(**{MPS_LIMIT: value.format(*lab.machine.uuids)})
    with pytest.raises(NoGpuError, match=f"{MPS_LIMIT} may use only 6"):
        job("acquire('7GiB')")
    assert job("dev = acquire(); dev.resize('2GiB'); dev.resize(None); dev.memory") == 6 * GiB
    assert f"since a process under this {MPS_LIMIT}" in job.said


def test_that_limit_holds_for_each_process_and_follows_its_gpu(build):
    lab = build(3)
    platform = {"CUDA_VISIBLE_DEVICES": "1,2", MPS_LIMIT: "0=2G,1=6G"}
    for job in [lab.holder("'6GiB', timeout=0", **platform) for _ in range(2)]:
        assert job("dev.index") == 2
        assert f"{lab.machine.uuids[2]}=6144M" in job(f"os.environ[{MPS_LIMIT!r}]")
        assert job(f"dev.release(); os.environ[{MPS_LIMIT!r}]") == "0=2G,1=6G"


@pytest.mark.parametrize("value", ["6G", "0=lots", "0=-1G"])
def test_a_limit_that_cannot_be_read_is_not_ignored_silently(build, value):
    assert f"in {MPS_LIMIT} cannot be read" in build(1).holder(**{MPS_LIMIT: value}).said


def test_a_limit_that_is_too_small_for_any_job_is_named(build):
    with pytest.raises(NoGpuError, match=f"context alone.*{MPS_LIMIT} may use only 512"):
        build(1).holder(**{MPS_LIMIT: "0=512M"})
