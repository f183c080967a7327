"""A function over a list, on several servers. Each call runs where a GPU has 8 GiB of room.

python examples/servers/sweep.py gpu1,gpu2,gpu3
"""

import socket
import sys

from distributed import Client, as_completed

from gpusession.integrations.dask import Cluster


def train(rate):
    """Your training goes here. The worker is pinned and capped already, so `cuda:0` is yours."""
    weight = 0.0
    for _ in range(20):
        weight -= rate * 2 * (weight - 3)
    return (weight - 3) ** 2, socket.gethostname()


if __name__ == "__main__":
    rates = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3]
    losses = {}
    with Cluster(sys.argv[1], mem="8GiB") as cluster, Client(cluster) as client:
        futures = dict(zip(client.map(train, rates), rates, strict=True))
        for future in as_completed(futures):
            rate = futures[future]
            losses[rate], host = future.result()
            print(f"rate {rate:<6g} loss {losses[rate]:.3g} on {host}")
    print(f"best rate: {min(losses, key=losses.get):g}")
