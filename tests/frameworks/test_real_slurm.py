"""A real one-node Slurm, without cgroups, in network and PID namespaces of its own."""

import json
import socket
import sys
from pathlib import Path

import pytest

from testbed.lab import CONTAINER, needs_namespaces, needs_root
from testbed.standin import GiB, MiB

pytestmark = [needs_root, needs_namespaces]

OFFER = 24 * GiB - 256 * MiB
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
GresTypes=gpu,{part}
LaunchParameters=use_interactive_step
InteractiveStepOptions="--interactive --preserve-env {folder}/shell"
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:4,{part}:{count}
PartitionName=all Nodes={host} Default=YES State=UP
"""
START = """
import subprocess
def srun(options, code):
    program = "import gpusession, time; " + code
    command = ["srun", "--quiet", *options.split(), sys.executable, "-c", program]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

def shell(command):
    done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return done.stdout.decode()

# With only `lo`, Slurm finds no address family that is configured.
os.system("ip link set lo up; ip address add 127.0.0.2/32 dev lo")
daemons = [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
while "idle" not in subprocess.getoutput("sinfo -h -o %T"):
    assert all(daemon.poll() is None for daemon in daemons)
    time.sleep(0.3)
"""
SHOW = "d = gpusession.acquire(timeout=0); print(d.index, d.memory, flush=True); time.sleep({})"
CLAIM = f"""#!{sys.executable}
import sys, time, gpusession
try:
    dev = eval("gpusession.acquire(timeout=0, " + "".join(sys.argv[1:2]) + ")")
    print("got:", dev.device, dev.index, round(dev.memory / {OFFER}, 2), flush=True)
    time.sleep(float("".join(sys.argv[2:]) or 0))
except gpusession.GpuSessionError as error:
    print("got:", *str(error).split())
"""


@pytest.fixture
def node(build, request):
    """Start a Slurm node. Its working folder has `claim`, which prints what `acquire` grants."""
    lab = build(4)
    part, count = getattr(request, "param", ("shard", 16))
    host = socket.gethostname().split(".")[0]
    settings = CONFIGURATION.format(host=host, folder=lab.folder, part=part, count=count)
    (lab.folder / "slurm.conf").write_text(settings)
    # Slurm wants a device file for each GPU, and numbers them in order.
    gres = f"Name=gpu File=/dev/tty[0-3]\nName={part} Count={count}\n"
    (lab.folder / "gres.conf").write_text(gres)
    for name, text in {"claim": CLAIM, "shell": "#!/bin/sh\n./claim"}.items():
        (lab.folder / name).write_text(text)
        (lab.folder / name).chmod(0o755)
    node = lab.process(prefix=(*CONTAINER, "--net"), SLURM_CONF=str(lab.folder / "slurm.conf"))
    node(f"os.chdir({str(lab.folder)!r})" + START)
    return node


def grants(node, command):
    output = node(f"shell({command!r})")
    print(output)
    return sorted(line[5:] for line in output.splitlines() if line.startswith("got: "))


def test_jobs_stay_on_their_gpus_and_tasks_divide_them(node):
    first = node(f"held = srun('--gres=gpu:1', {SHOW.format(60)!r}); held.stdout.readline()")
    assert first.split() == ["0", str(OFFER)]
    tasks = node(f"srun('--gres=gpu:2 -n4', {SHOW.format(3)!r}).communicate()[0]")
    assert sorted(tasks.splitlines())[:4] == [f"{gpu} {OFFER // 2}" for gpu in (1, 1, 2, 2)]
    assert tasks.count("since 2 of the step's tasks share each GPU") == 4
    greedy = node("srun('--gres=gpu:1', 'gpusession.acquire(devices=[3])').communicate()[0]")
    assert "not given to Slurm job" in greedy
    assert "was given no GPU" in node("srun('', 'gpusession.acquire()').communicate()[0]")


def test_jobs_share_a_card_through_shards(node):
    jobs = f"jobs = [srun('--gres=shard:2', {SHOW.format(60)!r}) for _ in range(2)]\n"
    for lines in node(jobs + "[(j.stdout.readline(), j.stdout.readline()) for j in jobs]"):
        granted, note = sorted(lines)  # Slurm forwards stdout and stderr in either order.
        assert "may use only 50% of a GPU" in note
        assert granted == f"0 {OFFER // 2}\n"


def test_a_jobs_queue_uses_only_its_own_gpus(node):
    node(f"held = srun('--gres=gpu:1', {SHOW.format(60)!r}); held.stdout.readline()")
    script = (
        "import os, sys; command = sys.executable + ' -m gpusession '; "
        "os.system(f'yes true | head -4 | {command} submit --file - && {command} wait')"
    )
    assert "keep it alive" in node(f"srun('--gres=gpu:1', {script!r}).communicate()[0]")
    jobs = node("subprocess.getoutput(sys.executable + ' -m gpusession history --json')")
    submitted = [job for job in json.loads(jobs)["jobs"] if job["kind"] == "submit"]
    assert [(job["state"], job["gpus"]) for job in submitted] == [("done", [1])] * 4


def test_every_way_of_starting_a_process_gets_the_jobs_gpu(node):
    node(f"held = srun('--gres=gpu:1', {SHOW.format(170)!r}); held.stdout.readline()")
    # An adopted ssh session has only the job's number.
    ssh = "env $(env | grep -Eo '^(SLURM|CUDA)[^=]*' | grep -v CONF | sed 's/^/-u /')"
    folder = Path(node("os.getcwd()"))
    (folder / "ssh").write_text(f"{ssh} SLURM_JOB_ID=$SLURM_JOB_ID ./claim")
    for command in (
        "sbatch --wait --gres=gpu:1 -o batch.out --wrap ./claim; cat batch.out",
        "sbatch --wait --gres=gpu:1 -o step.out --wrap 'srun ./claim'; cat step.out",
        "salloc --gres=gpu:1 ./claim",
        "salloc --gres=gpu:1 srun ./claim",
        "salloc --gres=gpu:1",
        f"salloc --gres=gpu:1 sh {folder}/ssh",
    ):
        assert grants(node, command) == ["cuda:0 1 1.0"], command


def test_a_step_gets_only_its_own_part_of_the_job(node):
    batch = "sbatch --wait {} -o out --wrap '{}'; cat out"
    [refusal] = grants(node, batch.format("--gres=gpu:1", "srun --gres=none ./claim"))
    assert "This step was given none of the GPUs" in refusal
    [refusal] = grants(node, "salloc --gres=gpu:1 srun --gres=none ./claim")
    assert "This step was given none of the GPUs" in refusal
    one_each = grants(node, "srun -n2 --gpus-per-task=1 ./claim '' 3")
    assert one_each == ["cuda:0 0 1.0", "cuda:0 1 1.0"]
    # The second job inherits the variables of a step that has four tasks and another GPU.
    inner = "sbatch --wait -n1 --gres=gpu:1 -o out --wrap ./claim; cat out"
    outer = f"srun -n4 --gres=gpu:1 sh -c 'test $SLURM_PROCID != 0 || ({inner})'"
    assert grants(node, outer) == ["cuda:0 1 1.0"]
    # Here it inherits a count of shards. Slurm 22.05 may even give it the GPU of that shard.
    [whole] = grants(node, f"srun --gres=shard:1 sh -c '{inner}'")
    assert whole in ("cuda:0 0 1.0", "cuda:0 1 1.0")


def test_ranks_each_get_their_own_gpu_and_see_the_others(node):
    ranks = grants(node, "srun --ntasks-per-node=4 --gres=gpu:4 ./claim count=4 4")
    assert ranks == [f"cuda:{n} {n} 1.0" for n in range(4)]
    run = f"{sys.executable} -m gpusession run --count 2"
    for command in (f"{run} srun ./claim count=2 4", f"srun {run} ./claim count=2 4"):
        batch = f"sbatch --wait -n2 --gres=gpu:2 -o out --wrap '{command}'; cat out"
        assert grants(node, batch) == ["cuda:0 0 1.0", "cuda:1 1 1.0"], command


@pytest.mark.parametrize(
    ("node", "gres"),
    [(("shard", 16), "shard:1"), (("shard", 24576), "shard:1536"), (("mps", 400), "mps:25")],
    indirect=["node"],
    ids=["shards", "24K shards", "mps"],
)
def test_a_job_with_a_quarter_of_a_gpu_cannot_take_more(node, gres):
    assert grants(node, f"srun --gres={gres} ./claim") == ["cuda:0 0 0.25"]
    assert grants(node, f"salloc --gres={gres} ./claim") == ["cuda:0 0 0.25"]
    [refusal] = grants(node, f"srun --gres={gres} ./claim mem=0.3")
    assert "may use only 25%" in refusal
    twice = "sh -c './claim mem=0.2 5 & ./claim mem=0.2 5; wait'"
    refusal, granted = grants(node, f"srun --gres={gres} {twice}")
    assert granted == "cuda:0 0 0.2"
    assert "which is held by" in refusal
