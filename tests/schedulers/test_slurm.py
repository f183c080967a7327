"""What Slurm sets and what `scontrol` prints. `tests/frameworks` runs a real node."""

import platform

import pytest

from gpusession import AcquireTimeoutError, InvalidRequestError, NoGpuError
from gpusession._schedulers.scontrol import JobInfo, parse
from testbed.lab import eventually
from testbed.standin import GiB, Gpu, MiB
from tests.caps.test_jax import POOL_LIMIT
from tests.parking.conftest import Job

OFFER = 24 * GiB - 256 * MiB
ALL = "[gpu.index for gpu in dev.gpus]"
HERE = platform.node().partition(".")[0]


def shown(job, node="gpu:2,shard:16", nodes=HERE):
    return (
        f"JobId=4711 JobName=a Gres=shard:1 JobState=RUNNING   "
        f"Nodes={nodes} CPU_IDs=0-1 Mem=0 GRES={job} MinCPUsNode=1\n"
        f"NodeName={HERE} Gres={node} GresDrain=N/A GresUsed=gpu:0\n"
    )


def with_scontrol(lab, output=""):
    """Give the lab a stand-in `scontrol`. Each call of it adds a line to the file `asked`."""
    script = lab.folder / "scontrol"
    script.write_text(f"#!/bin/sh\necho >> {lab.folder}/asked\necho '{output}'\n")
    script.chmod(0o755)
    lab.env["PATH"] = f"{lab.folder}:{lab.env['PATH']}"
    return lab


def in_slurm(lab, job="4711", **settings):
    return lab.process(SLURM_JOB_ID=job, SLURMD_NODENAME=HERE, **settings)


def with_shards(lab, job="4711", shards=2, **settings):
    gpu = {"CUDA_VISIBLE_DEVICES": "1", "SLURM_JOB_GPUS": "1"}
    return in_slurm(lab, job, SLURM_SHARDS_ON_NODE=str(shards), **gpu, **settings)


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


def test_a_job_never_gets_another_jobs_gpu(build):
    lost = in_slurm(build(Gpu(), Gpu(lost=True)), SLURM_JOB_GPUS="1", CUDA_VISIBLE_DEVICES="1")
    strayed = in_slurm(build(4), SLURM_JOB_GPUS="2", CUDA_VISIBLE_DEVICES="0")
    for job in (lost, strayed):
        with pytest.raises(NoGpuError):
            job("acquire(0.5)")


def test_a_steps_tasks_divide_its_gpus(build):
    lab = build(3)
    step = {"SLURM_STEP_TASKS_PER_NODE": "1(x2),4", "SLURM_NODEID": "2", "SLURM_GPUS_ON_NODE": "2"}
    tasks = [in_slurm(lab, CUDA_VISIBLE_DEVICES="1,2", **step) for _ in range(4)]
    granted = [task("dev = acquire(timeout=0); dev.index, dev.memory") for task in tasks]
    assert sorted(granted) == [(1, OFFER // 2)] * 2 + [(2, OFFER // 2)] * 2
    assert "since 2 of the step's tasks share each GPU" in tasks[0].said


def test_ranks_see_all_their_gpus_and_each_has_its_own(build):
    lab = build(3)
    step = {"SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_GPUS_ON_NODE": "2", "SLURM_STEP_GPUS": "1,2"}
    ranks = [in_slurm(lab, CUDA_VISIBLE_DEVICES="1,2", SLURM_LOCALID=n, **step) for n in "01"]
    for local, rank in enumerate(ranks):
        granted = rank("dev = acquire(count=2, timeout=0); dev.device, dev.index, dev.memory")
        assert granted == (f"cuda:{local}", local + 1, OFFER)
        assert rank("len(cuda.visible())") == 2
        assert rank(POOL_LIMIT) == int(0.9 * OFFER)
    assert [len(gpu["leases"]) for gpu in lab.status()["gpus"]] == [0, 1, 1]


def test_a_rank_may_have_a_context_on_another_ranks_gpu_and_no_more(build):
    lab = build(4)
    step = {
        "SLURM_STEP_TASKS_PER_NODE": "4",
        "SLURM_GPUS_ON_NODE": "4",
        "SLURM_STEP_GPUS": "0,1,2,3",
    }
    first, *others = (in_slurm(lab, SLURM_LOCALID=n, **step) for n in "0123")
    for rank in others:
        rank("acquire(count=4); cuda.context(0)")
    assert first("acquire(count=4, timeout=0).memory") == OFFER - 3 * 500 * MiB
    assert "is rank 0 of 4, and may fill only GPU 0" in first.said
    others[0]("cuda.alloc(2 * GiB)")
    eventually(lambda: "That GPU is another rank's" in others[0].said)
    assert "strayed" not in others[1].said


def test_a_jobs_leases_never_add_up_to_more_than_its_shards(build):
    lab = with_scontrol(build(2), shown("shard:2(IDX:1)"))
    first, second = with_shards(lab), with_shards(lab)
    assert first("dev = acquire(); dev.resize('2GiB'); dev.resize(None); dev.memory") == OFFER // 4
    assert "since Slurm job 4711 may use only 25%" in first.said
    for request in ("dev.resize(1.0)", "acquire(0.5)", "acquire('8GiB')"):
        with pytest.raises(NoGpuError, match=r"(?s)may use only 25%.*--gres=shard"):
            first(request)
    with pytest.raises(AcquireTimeoutError, match=f"only 25%.*held by.*{first.pid}"):
        second("acquire('2GiB', timeout=0)")

    second.wait_in_line("acquire('3GiB').memory")
    assert with_shards(lab, job="4712")("acquire(timeout=0).memory") == OFFER // 4
    first("dev.resize('2GiB')")
    assert second.result() == 3 * GiB
    with pytest.raises(AcquireTimeoutError):
        first("dev.resize('4GiB', timeout=0)")


def test_workers_keep_to_the_jobs_shards_too(build):
    job = with_shards(with_scontrol(build(2), shown("shard:2(IDX:1)")))
    assert job("""
        def budgets():
            time.sleep(0.3)
            return sum(lease.memory for lease in status().gpus[1].leases)
        with gpusession.Executor("2GiB") as pool:
            seen = [task.result() for task in [pool.submit(budgets) for _ in range(4)]]
        max(seen)
    """) in (2 * GiB, 4 * GiB)


def test_a_step_has_its_own_limit_inside_the_jobs(build):
    lab = with_scontrol(build(2), shown("shard:4(IDX:1)"))
    steps = [with_shards(lab, SLURM_STEP_ID=n, SLURM_GPUS_ON_NODE="1") for n in "0012"]
    assert [step("acquire(timeout=0).memory") for step in steps[::2]] == [OFFER // 4] * 2
    for step, holder in zip(steps[1::2], ("step 0 of Slurm", "Slurm job 4711"), strict=True):
        with pytest.raises(AcquireTimeoutError, match=holder):
            step("acquire(0.1, timeout=0)")


def test_shards_that_are_spread_over_two_gpus_count_on_each(build):
    lab = with_scontrol(build(2), shown("shard:6(4/8,2/8)"))
    job = in_slurm(lab, SLURM_JOB_GPUS="0,1", SLURM_SHARDS_ON_NODE="6", SLURM_GPUS_ON_NODE="2")
    with pytest.raises(NoGpuError, match="only 25%"):
        job("acquire(0.3, devices=[1])")
    assert job("with acquire(count=2) as dev: size = dev.memory\nsize") == OFFER // 4


def test_the_controller_is_asked_once(build):
    lab = with_scontrol(build(2), shown("shard:2(IDX:1)"))
    with_shards(lab)("acquire()\nfor _ in range(10):\n    with acquire('2GiB'): pass")
    assert (lab.folder / "asked").read_text() == "\n"


def test_without_an_answer_the_size_of_a_shard_is_not_guessed(build):
    job = with_shards(with_scontrol(build(2)))
    with pytest.raises(InvalidRequestError, match="Give `mem`"):
        job("acquire()")
    assert job("dev = acquire('2GiB'); dev.index") == 1
    assert "`mem` cannot be checked" in job.said
    with pytest.raises(InvalidRequestError, match="did not say how large"):
        job("dev.resize(None)")


def test_what_a_release_leaves_behind_counts_against_the_shards(build):
    lab = with_scontrol(build(2), shown("shard:2(IDX:1)"))
    first, second = with_shards(lab), with_shards(lab)
    first("with acquire(): cuda.context(); block = cuda.alloc(5 * GiB)")
    with pytest.raises(AcquireTimeoutError, match="left after release"):
        second("acquire('2GiB', timeout=0)")
    assert first("with acquire(timeout=0) as dev: size = dev.memory\nsize") == OFFER // 4
    first("cuda.free(block)")
    assert second("acquire(timeout=10).memory") == OFFER // 4


def test_a_parked_job_that_has_outgrown_its_shards_comes_back(build):
    lab = with_scontrol(build(2, parking=0.0), shown("shard:2(IDX:1)"))
    lab.env |= with_shards(lab)("{k: v for k, v in os.environ.items() if 'SLURM' in k}")
    job = Job(lab, mebibytes=5700)
    [id] = lab.submit(*job.words)
    job.check_runs()
    assert lab.command("park", id).returncode == 0
    assert lab.machine.used(1) == 0
    lab.command("resume", id)
    job.check_runs()


def test_shards_that_were_the_submitters_do_not_limit_a_whole_gpu(build):
    job = with_shards(with_scontrol(build(2), shown("gpu:1(IDX:1)")))
    assert job("acquire().memory") == OFFER


@pytest.mark.parametrize(
    ("output", "share"),
    [(shown("mps:25(IDX:1)", "gpu:2,mps:200"), 0.25), ("", 0.25), (shown("gpu:1(IDX:1)"), 1)],
    ids=["--gres=mps:25", "no answer", "the user's own setting"],
)
def test_a_percentage_of_mps(build, output, share):
    lab = with_scontrol(build(2), output)
    job = in_slurm(lab, SLURM_JOB_GPUS="1", CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="25")
    assert job("dev = acquire(); dev.index, dev.memory") == (1, int(OFFER * share))


@pytest.mark.parametrize(("cards", "index"), [(4, 2), (1, 0)], ids=["no cgroup", "cgroup"])
def test_ssh_into_a_job_gets_that_jobs_gpu(build, cards, index):
    session = with_scontrol(build(cards), shown("gpu:1(IDX:2)")).process(SLURM_JOB_ID="4711")
    assert session("dev = acquire(fallback='cpu'); dev.index, dev.memory") == (index, OFFER)


def test_ssh_with_no_answer_takes_what_is_visible_and_says_so(build):
    lab, salloc = with_scontrol(build(1)), {"SLURM_JOB_ID": "4711", "SLURM_JOB_NODELIST": "gpu07"}
    assert "did not say which GPUs" in lab.holder(SLURM_JOB_ID="4711").said
    with pytest.raises(NoGpuError, match="`srun`"):
        lab.holder("0.1", **salloc)
    assert lab.holder("fallback='cpu'", **salloc)("dev.device") == "cpu"


def test_the_shell_of_salloc_does_not_take_the_login_nodes_gpu(build):
    lab = with_scontrol(build(1), shown("gpu:1(IDX:0)", nodes="gpu07"))
    with pytest.raises(NoGpuError, match=r"is on gpu07, not on this machine.*`srun`"):
        lab.holder(SLURM_JOB_ID="4711", SLURM_JOB_NODELIST="gpu07")


@pytest.mark.parametrize(
    ("job", "node", "shares"),
    [
        ("gpu:a100:2(IDX:0,3)", "gpu:a100:4(S:0-1)", {0: 1, 3: 1}),
        ("gpu(IDX:1-2)", "gpu:4", {1: 1, 2: 1}),
        ("shard:6144(IDX:1)", "gpu:2(S:0),shard:48K(S:0)", {1: 0.25}),
        ("shard:a30:5(0/4,4/4,1/4)", "gpu:a30:3,shard:a30:12", {1: 1, 2: 0.25}),
        ("shard:2(IDX:0)", "gpu:a:1,gpu:b:1,shard:a:4,shard:b:8", {0: 0.25}),
        ("shard:2(IDX:0)", "(null)", {0: None}),
        ("", "gpu:4", {}),
        ("gpu:1(CNT:1)", "gpu:4", None),
    ],
)
def test_what_scontrol_prints(job, node, shares):
    assert parse(shown(job, node), HERE).shares == shares


@pytest.mark.parametrize(
    ("node", "shares"), [("gpu02", {0: 1}), ("gpu07", {1: 1}), ("r2n3", {1: 1}), ("gpu04", {})]
)
def test_a_job_on_several_nodes(node, shares):
    job = (
        "JobId=1 Nodes=gpu[01-03] CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:0)"
        " Nodes=gpu07,r[1-2]n[3,5] CPU_IDs=0,4 Mem=1 GRES=gpu:1(IDX:1)\n"
    )
    assert parse(job, node).shares == shares
    assert parse(f"{node}\n{job}", "host-name").shares == shares


def test_an_error_is_no_answer():
    assert parse("slurm_load_jobs error: Invalid job id specified\n", HERE) == JobInfo()
