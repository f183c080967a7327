"""The process that has the cluster, and what its tasks do."""

from testbed.lab import PRELUDE, eventually

_CLIENT = """
import json, subprocess
from pathlib import Path
from distributed import Client, wait
from gpusession.integrations.dask import Cluster

def task(number, folder, seconds=0.0, until=None):
    '''Notes its start, holds some memory, and tells where and under which cap it has run.'''
    host = Path(os.environ["GPUSESSION_DIR"]).parent.name
    cuda.context()
    with open(f"{folder}/starts", "a") as starts:
        starts.write(f"{host} {number} {os.getpid()}\\n")
    time.sleep(seconds)
    while until and not os.path.exists(f"{folder}/{until}"):
        time.sleep(0.05)
    cap = json.loads(os.environ["GPUSESSION_CAP"])["limits"]
    return dict(number=number, host=host, pid=os.getpid(), gpus=cuda.visible(), cap=cap)

def keeper():
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return next(address for address in workers if workers[address]["name"] == "keeper")

def statuses():
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    return [worker["status"] for worker in workers if worker["name"] != "keeper"]

def sweep(numbers, **options):
    return client.map(task, numbers, folder=FOLDER, **options)
"""


def script(servers, lab=None):
    """A process that has imported all that a sweep needs."""
    prelude = f"{PRELUDE}{_CLIENT}FOLDER = {str(servers.folder)!r}\n"
    return (lab or servers.client).process(prelude=prelude)


def connect(servers, arguments, lab=None):
    """A process with a `cluster` and a `client`."""
    process = script(servers, lab)
    process(f"cluster = Cluster({arguments}, address='127.0.0.1'); client = Client(cluster)")
    return process


def starts(servers, host=None):
    """The number of each task that has been started, in order."""
    file = servers.folder / "starts"
    rows = [line.split() for line in file.read_text().splitlines()] if file.exists() else []
    return [int(number) for where, number, _ in rows if host in (None, where)]


def becomes_free(lab, within=30):
    """Waits until a host has no lease and no waiter."""
    return eventually(lambda: not (lab.leases() or lab.status()["queue"]), within)


def becomes_empty(lab, within=30):
    """Waits until no process of the cluster is left on a host, and no lease or waiter."""
    return eventually(lambda: not lab.detached(), within) and becomes_free(lab)


def seen_from(lab, address):
    """Through a pipe, sshd cannot tell where a login has come from. This says it for sshd."""
    (lab.folder / ".bashrc").write_text(f"export SSH_CONNECTION='{address} 50000 127.0.0.1 22'\n")
