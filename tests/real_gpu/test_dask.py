"""A Dask cluster on this machine alone, which needs no ssh and listens only on loopback."""

from testbed.standin import GiB, MiB

from .card import FILL, FRAMEWORKS, Meter

SWEEP = """
from distributed import Client
from gpusession.integrations.dask import Cluster

def task(code):
    names = {}
    exec(code, names)
    is_right, filled = names["product"](), names["fill"]()
    open(f"{folder}/{os.getpid()}.full", "w").close()
    while sum(name.endswith(".full") for name in os.listdir(folder)) < 2:
        time.sleep(0.05)
    time.sleep(0.1)  # Both hold their memory now, for the meter to see.
    return os.getpid(), is_right, filled

with Cluster(["localhost"], mem="8GiB", address="127.0.0.1") as cluster, Client(cluster) as client:
    results = client.gather(client.map(task, programs))
results
"""


def test_two_workers_share_the_card_and_stop_at_their_caps(lab):
    user, programs = lab.process(), [FRAMEWORKS[name] + FILL for name in ("torch", "cupy")]
    user(f"folder, programs = {str(lab.folder)!r}, {programs!r}")
    with Meter() as meter:
        results = user.start(SWEEP).result(within=60)
    assert len({pid for pid, *_ in results}) == 2
    assert meter.most == 2
    for pid, is_right, filled in results:
        print(f"filled {filled / MiB:.0f} MiB, peak {meter.peaks[pid] / MiB:.0f} MiB")
        assert is_right
        assert 0.85 * 8 * GiB < filled <= 7 * GiB
        assert meter.peaks[pid] <= 8 * GiB
    assert lab.leases() == []
