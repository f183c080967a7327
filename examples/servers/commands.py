"""A file of shell commands, one on each line, on several servers. Each has half a GPU.

    python examples/servers/commands.py gpu1,gpu2,gpu3 jobs.txt

When the command on line N has ended, its output is written to logs/N.log on this machine.
"""

import subprocess
import sys
from pathlib import Path

from distributed import Client, as_completed

from gpusession.integrations.dask import Cluster


def run(command):
    """The shell inherits the worker's pin and caps."""
    return subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


if __name__ == "__main__":
    hosts, jobs_file = sys.argv[1:]
    logs = Path("logs")
    logs.mkdir(exist_ok=True)
    failures = 0
    with Cluster(hosts, mem=0.5) as cluster, Client(cluster) as client:
        numbers = {}
        for number, line in enumerate(Path(jobs_file).read_text().splitlines(), 1):
            if line.strip() and not line.lstrip().startswith("#"):
                # Without pure=False, Dask would run two equal lines only once.
                numbers[client.submit(run, line, pure=False)] = number
        for future in as_completed(numbers):
            done, log = future.result(), logs / f"{numbers[future]}.log"
            log.write_bytes(done.stdout)
            failures += done.returncode != 0
            print(f"{log}: exit code {done.returncode} from {done.args}")
    sys.exit(1 if failures else 0)
