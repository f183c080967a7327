"""The environments that schedulers document. Real Spark and Slurm are in `tests/frameworks`."""

import json
import subprocess

import pytest

from gpusession import InvalidRequestError, NoGpuError
from testbed.standin import GiB, Gpu, MiB

OFFER = 24 * GiB - 256 * MiB
ALL = "[gpu.index for gpu in dev.gpus]"


def in_slurm(lab, **settings):
    return lab.process(SLURM_JOB_ID="4711", **settings)


@pytest.mark.parametrize(
    ("cards", "settings", "given"),
    [
        (4, {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_JOB_GPUS": "2,3"}, [2, 3]),
        (4, {"SLURM_JOB_GPUS": "1,2,3", "SLURM_STEP_GPUS": "2,3"}, [2, 3]),
        (2, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_JOB_GPUS": "4,6"}, [0, 1]),
        (2, {"CUDA_VISIBLE_DEVICES": "1,6", "SLURM_JOB_GPUS": "1,6"}, [0, 1]),
    ],
    ids=["plain", "variable lost", "cgroup", "cgroup with the node's numbers"],
)
def test_a_job_stays_inside_its_devices(build, cards, settings, given):
    job = in_slurm(build(cards), **settings)
    with pytest.raises(NoGpuError, match="--gres=gpu"):
        job("acquire(count=3)")
    assert job(f"dev = acquire(count=2); {ALL}") == given


def test_slurms_numbers_are_by_bus_even_on_mixed_cards(build):
    lab = build(Gpu(name="slow"), Gpu(name="fast", speed=1))
    job = in_slurm(lab, CUDA_VISIBLE_DEVICES="0", SLURM_JOB_GPUS="0")
    job("acquire(); cuda.context()")
    assert list(lab.machine.processes(0)) == [job.pid]


@pytest.mark.parametrize("settings", [{}, {"CUDA_VISIBLE_DEVICES": "NoDevFiles"}])
@pytest.mark.parametrize("options", [{}, {"init_error": 4}])
def test_a_job_without_a_gpu_is_told(build, settings, options):
    job = in_slurm(build(2, **options), **settings)
    with pytest.raises(NoGpuError, match=r"Slurm job 4711 was given no GPU.*--gres"):
        job("acquire(0.5)")
    assert job("acquire(fallback='cpu').device") == "cpu"


def test_a_steps_tasks_divide_its_gpus(build):
    lab = build(3)
    step = {"SLURM_STEP_TASKS_PER_NODE": "1(x2),4", "SLURM_NODEID": "2", "SLURM_GPUS_ON_NODE": "2"}
    tasks = [in_slurm(lab, CUDA_VISIBLE_DEVICES="1,2", **step) for _ in range(4)]
    granted = [task("dev = acquire(timeout=0); dev.index, dev.memory") for task in tasks]
    assert sorted(granted) == [(1, OFFER // 2)] * 2 + [(2, OFFER // 2)] * 2


def test_shards_are_a_share(build):
    lab = build(2)
    shards = {"CUDA_VISIBLE_DEVICES": "1", "SLURM_SHARDS_ON_NODE": "2", "PATH": str(lab.folder)}
    with pytest.raises(InvalidRequestError, match="Give `mem`"):
        in_slurm(lab, **shards)("acquire()")
    (scontrol := lab.folder / "scontrol").write_text(
        "#!/bin/sh\necho '  Gres=gpu:a30:2(S:0),shard:a30:16(S:0)'"
    )
    scontrol.chmod(0o755)
    with pytest.raises(NoGpuError, match="--gres=shard"):
        in_slurm(lab, **shards)("with acquire() as dev: dev.resize(1.0)")
    assert [in_slurm(lab, **shards)("acquire(timeout=0).memory") for _ in range(4)] == [
        OFFER // 4
    ] * 4
    for mem in ("0.5", "'8GiB'"):
        with pytest.raises(NoGpuError, match=r"25%.*--gres=shard"):
            in_slurm(lab, **shards)(f"acquire({mem})")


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
    (script := lab.folder / "discover").write_text(lab.command("spark-discover", "--script").stdout)
    script.chmod(0o755)
    found = json.loads(subprocess.check_output([script], env=lab.env))
    assert found == {"name": "gpu", "addresses": lab.machine.uuids[::3]}


def test_a_job_never_gets_another_jobs_gpu(build):
    lost = in_slurm(build(Gpu(), Gpu(lost=True)), SLURM_JOB_GPUS="1", CUDA_VISIBLE_DEVICES="1")
    strayed = in_slurm(build(4), SLURM_JOB_GPUS="2", CUDA_VISIBLE_DEVICES="0")
    for job in (lost, strayed):
        with pytest.raises(NoGpuError):
            job("acquire(0.5)")


@pytest.mark.parametrize("value", ["none", "7", "GPU-deadbeef"])
def test_a_containers_list_that_names_nothing_gives_nothing(build, value):
    with pytest.raises(NoGpuError, match="NVIDIA_VISIBLE_DEVICES"):
        build(3).holder(NVIDIA_VISIBLE_DEVICES=value)
