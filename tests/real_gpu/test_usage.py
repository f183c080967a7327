"""The monitor's sums on a real card."""

import json
import subprocess

import pytest

from testbed.standin import GiB, MiB


def smi(query):
    command = ["nvidia-smi", "--id=0", query, "--format=csv,noheader,nounits"]
    return [row.split(", ") for row in subprocess.check_output(command, text=True).splitlines()]


def test_the_sums_agree_with_nvidia_smi(lab):
    lab.env["GPUSESSION_USAGE"] = str(lab.folder / "usage.db")
    holder, outsider = lab.holder("'8GiB'", uses=3 * GiB), lab.process()
    outsider("cuda.context(); pointer = cuda.alloc(2 * GiB)")
    done = lab.command("monitor", "--once", "--every", "2h")
    assert done.returncode == 0, done.stderr
    used = {int(pid): int(mib) for pid, mib in smi("--query-compute-apps=pid,used_memory")}
    [[uuid, total, reserved]] = smi("--query-gpu=uuid,memory.total,memory.reserved")
    capacity, budget = int(total) - int(reserved), 8 * GiB / MiB

    report = json.loads(lab.command("usage", "--json").stdout)
    print(report, used, capacity)
    [gpu] = (gpu for gpu in report["gpus"] if gpu["uuid"] == uuid)
    expected = {
        "gpu_hours": 2 * budget / capacity,
        "unleased_gpu_hours": 2 * used[outsider.pid] / capacity,
        "memory_used": used[holder.pid] / budget,
        "free_gpu_hours": 2 * (capacity - budget - used[outsider.pid]) / capacity,
    }
    assert {key: gpu[key] for key in expected} == pytest.approx(expected, rel=0.002)
    [user] = (user for user in report["users"] if user["user"] == lab.leases()[0]["user"])
    assert user["gpu_hours"] == gpu["gpu_hours"]
    assert user["unleased_gpu_hours"] == gpu["unleased_gpu_hours"]
