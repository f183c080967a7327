"""``run``, ``Executor`` and ``status`` on a real card."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from testbed.lab import ROOT
from testbed.standin import GiB, MiB

from .card import FILL, FRAMEWORKS, Meter

SWEEP = """
from gpusession import Executor
def task(number):
    import cupy
    start = time.time()
    data = cupy.ones(current().memory - 2 * GiB, "uint8")
    time.sleep(1.5)
    if number == 5:
        os.abort()
    return start, time.time(), int(data[-1])
with Executor(mem=0.25) as pool:
    futures = [pool.submit(task, number) for number in range(16)]
[str(future.exception()) if future.exception() else future.result() for future in futures]
"""


def test_unmodified_scripts_stop_at_the_cap(lab):
    def run(code):
        script = code + FILL + "import time; product(); print(fill()); time.sleep(0.5)"
        return lab.command("run", "--mem", "8G", "--", sys.executable, "-c", script)

    with Meter() as meter, ThreadPoolExecutor() as threads:
        for done in threads.map(run, FRAMEWORKS.values()):
            last = done.stderr.splitlines()[-1]
            print(int(done.stdout) / MiB, last)
            assert 0.85 * 8 * GiB < int(done.stdout) <= 7 * GiB
            assert last.startswith("gpusession: the command finished")
            assert "; peak 7." in last
    assert max(meter.peaks.values()) <= 8 * GiB


def test_a_sweep_runs_four_at_a_time_and_survives_a_crash(lab):
    results = lab.process()(SWEEP)
    assert "SIGABRT" in results.pop(5)
    assert [last for *_, last in results] == [1] * 15
    assert max(sum(a <= start < b for a, b, _ in results) for start, *_ in results) == 4
    assert lab.leases() == []


def test_status_agrees_with_nvidia_smi(lab):
    def smi(query):
        command = ["nvidia-smi", "--id=0", query, "--format=csv,noheader,nounits"]
        return [row.split(", ") for row in subprocess.check_output(command, text=True).splitlines()]

    lab.holder("0.25, label='first'", uses=3 * GiB)
    lab.holder("'8GiB', label='second'", uses=GiB)
    lab.process()("cuda.context()")
    print(lab.command("status").stdout)
    gpu = json.loads(lab.command("status", "--json").stdout)["gpus"][0]
    [[uuid, name, total, used]] = smi("--query-gpu=uuid,name,memory.total,memory.used")
    assert (gpu["uuid"], gpu["name"], gpu["total"] // MiB) == (uuid, name, int(total))
    assert abs(gpu["used"] / MiB - int(used)) <= 1
    ours = {user["pid"]: user["used"] // MiB for user in gpu["leases"] + gpu["outsiders"]}
    assert ours == {
        int(pid): int(used) for pid, used in smi("--query-compute-apps=pid,used_memory")
    }


def test_the_training_examples(lab):
    with ThreadPoolExecutor() as threads:
        scripts = [ROOT / f"examples/train_{name}.py" for name in FRAMEWORKS]
        for done in threads.map(lab.run, scripts):
            assert done.stdout.startswith("slope 3.00 on NVIDIA"), done.stderr
