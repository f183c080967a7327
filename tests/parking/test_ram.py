"""Whether the host has room for what a GPU holds."""

import os

import pytest

from gpusession._os import ram
from testbed.lab import eventually
from testbed.standin import GiB, Gpu, MiB

from .conftest import Job, start_low

VERSION_2 = {
    "proc/7/cgroup": "0::/lab/job\n",
    "sys/fs/cgroup/lab/job/memory.max": "max\n",
    "sys/fs/cgroup/lab/memory.max": f"{16 * GiB}\n",
    "sys/fs/cgroup/lab/memory.current": f"{10 * GiB}\n",
    "sys/fs/cgroup/lab/memory.stat": f"anon 1\ninactive_file {GiB}\nactive_file {GiB}\nshmem 9\n",
}
VERSION_1 = {
    "proc/7/cgroup": "5:cpu:/other\n4:memory:/job\n0::/\n",
    "sys/fs/cgroup/memory/job/memory.limit_in_bytes": f"{16 * GiB}\n",
    "sys/fs/cgroup/memory/job/memory.usage_in_bytes": f"{10 * GiB}\n",
    "sys/fs/cgroup/memory/job/memory.stat": f"total_inactive_file {GiB}\ntotal_active_file {GiB}\n",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_every_cgroup_above_the_process_counts_but_not_its_page_cache(tmp_path, files):
    files = {
        "proc/meminfo": f"MemTotal: {100 * 2**20} kB\nMemAvailable: {50 * 2**20} kB\n",
        **files,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [found.available for found in ram.limits(7, tmp_path)] == [50 * GiB, 8 * GiB]


def test_two_that_park_at_one_moment_do_not_count_on_the_same_memory(build):
    spare = min(found.available - max(GiB, found.total // 20) for found in ram.limits(os.getpid()))
    lab = build(Gpu(4 * spare // MiB * MiB))
    lab.machine.stall("before", "Checkpoint")  # The first one's memory stays on its way out.
    for name in "ab":
        start_low(lab, Job(lab, name, int(0.7 * spare / MiB)), mem="0.5")
    lab.waiter()
    eventually(lambda: "of RAM" in lab.command("history").stdout)
    eventually(lambda: lab.machine.is_stalled)
