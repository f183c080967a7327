"""A real one-node Slurm, without cgroups, in network and PID namespaces of its own."""

import json
import socket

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
GresTypes=gpu,shard
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:4,shard:16
PartitionName=all Nodes={host} Default=YES State=UP
"""
START = """
import subprocess
def srun(options, code):
    program = "import gpusession, time; " + code
    command = ["srun", "--quiet", *options.split(), sys.executable, "-c", program]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

# With only `lo`, Slurm finds no address family that is configured.
os.system("ip link set lo up; ip address add 127.0.0.2/32 dev lo")
daemons = [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
while "idle" not in subprocess.getoutput("sinfo -h -o %T"):
    assert all(daemon.poll() is None for daemon in daemons)
    time.sleep(0.3)
"""
SHOW = "d = gpusession.acquire(timeout=0); print(d.index, d.memory, flush=True); time.sleep({})"


@pytest.fixture
def node(build):
    lab = build(4)
    host = socket.gethostname().split(".")[0]
    (lab.folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=lab.folder))
    # Slurm wants a device file for each GPU, and numbers them in order.
    (lab.folder / "gres.conf").write_text("Name=gpu File=/dev/tty[0-3]\nName=shard Count=16\n")
    node = lab.process(prefix=(*CONTAINER, "--net"), SLURM_CONF=str(lab.folder / "slurm.conf"))
    node(START)
    return node


def test_jobs_stay_on_their_gpus_and_tasks_divide_them(node):
    first = node(f"held = srun('--gres=gpu:1', {SHOW.format(60)!r}); held.stdout.readline()")
    assert first.split() == ["0", str(OFFER)]
    tasks = node(f"srun('--gres=gpu:2 -n4', {SHOW.format(3)!r}).communicate()[0]")
    assert sorted(tasks.splitlines()) == [f"{gpu} {OFFER // 2}" for gpu in (1, 1, 2, 2)]
    greedy = node("srun('--gres=gpu:1', 'gpusession.acquire(devices=[3])').communicate()[0]")
    assert "not given to Slurm job" in greedy
    assert "was given no GPU" in node("srun('', 'gpusession.acquire()').communicate()[0]")


def test_jobs_share_a_card_through_shards(node):
    jobs = f"jobs = [srun('--gres=shard:2', {SHOW.format(60)!r}) for _ in range(2)]\n"
    assert node(jobs + "[job.stdout.readline() for job in jobs]") == [f"0 {OFFER // 2}\n"] * 2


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
