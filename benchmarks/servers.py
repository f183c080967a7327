"""Several servers: a sweep on Dask, and ``status --hosts``. It needs root and sshd.

Each host is a stand-in driver behind a real sshd on this machine, so all share its cores.
"""

import contextlib
import functools
import os
import sys
import tempfile
import time
from pathlib import Path

from testbed.lab import eventually
from testbed.servers import Servers, is_isolated, isolate
from testbed.timing import medians, report, take_turns

TASKS, WORKERS_PER_HOST = 300, 4
#: Seconds that a login takes on a network, for the second pair of figures of `status`.
LOGIN = 2

SWEEP = """
from distributed import Client
from gpusession.integrations.dask import Cluster

def hold(number):
    open(f"{folder}/{number}.up", "w").close()
    while not os.path.exists(f"{folder}/go"):
        time.sleep(0.01)

def task(number):
    time.sleep(1)

cluster = Cluster(hosts, mem=share, address="127.0.0.1")
client = Client(cluster)
holding = client.map(hold, range(workers))
"""
TIMED = f"""
start = time.perf_counter()
open(f"{{folder}}/go", "w").close()
client.gather(client.map(task, range({TASKS})))
time.perf_counter() - start
"""


@contextlib.contextmanager
def servers_with(count):
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Servers(Path(name))) as servers:
        for number in range(count):
            servers.add(f"gpu{number}")
        yield servers


def sweep(count):
    """Returns the seconds that the tasks take once every worker is up."""
    workers = count * WORKERS_PER_HOST
    with servers_with(count) as servers:
        user = servers.client.process()
        user(f"hosts, folder = {list(servers.hosts)}, {str(servers.folder)!r}")
        user(f"workers, share = {workers}, {1 / WORKERS_PER_HOST}")
        start = time.perf_counter()
        user(SWEEP)
        eventually(lambda: len(list(servers.folder.glob("*.up"))) == workers, within=120)
        report(f"{workers} workers: until all are up", f"{time.perf_counter() - start:.1f} s")
        seconds, ideal = user.start(TIMED).result(within=300), TASKS / workers
        report(
            f"{workers} workers: {TASKS} tasks", f"{seconds:.1f} s, {seconds / ideal:.3f} x ideal"
        )
        user("client.close(); cluster.close()")
    return seconds


def time_status(servers, count):
    hosts = ",".join(list(servers.hosts)[:count])
    start = time.perf_counter()
    done = servers.client.command("status", "--json", "--hosts", hosts)
    assert done.returncode == 0, done.stdout
    return time.perf_counter() - start


def compare_status(servers, title):
    measures = {count: functools.partial(time_status, servers, count) for count in (1, 10)}
    seconds = medians(take_turns(measures, 5))
    report(f"status --hosts, 1 and 10 hosts, {title}", f"{seconds[1]:.2f} s, {seconds[10]:.2f} s")


def status():
    with servers_with(10) as servers:
        compare_status(servers, "no delay")
        for name in servers.hosts:
            servers.delay(name, f"sleep {LOGIN}")
        compare_status(servers, f"logins of {LOGIN} s")
        # Real hosts have cores of their own. This leaves out the work of their Pythons.
        answer = servers.folder / "answer.json"
        answer.write_text(servers.hosts["gpu0"].command("status", "--json").stdout)
        for lab in servers.hosts.values():
            (lab.folder / ".bashrc").write_text(f"cat {answer}; exit\n")
        compare_status(servers, "the same, recorded answers")


if __name__ == "__main__":
    if not is_isolated():
        isolate(sys.argv)
    report("Load average at the start", f"{os.getloadavg()[0]:.1f}")
    three, one = sweep(3), sweep(1)
    report("Three hosts against one", f"{one / three:.2f} x")
    report("Load average after the sweeps", f"{os.getloadavg()[0]:.1f}")
    status()
    report("Load average at the end", f"{os.getloadavg()[0]:.1f}")
