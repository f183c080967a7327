"""Parked jobs lose nothing."""

import contextlib
import re
import sys
from pathlib import Path

import psutil
import pytest

from testbed.kernel import Kernel
from testbed.lab import eventually

from .card import processes

TRAIN = sys.executable, Path(__file__).with_name("trainings.py")


def steps(path):
    return path.stat().st_size if path.exists() else 0


def check_all_run(paths):
    before = {path: steps(path) for path in paths}
    eventually(lambda: all(steps(path) > before[path] + 20 for path in paths), within=60)


def weights(lab, id):
    [found] = re.findall(r"weights (\w+)", lab.command("logs", id).stdout)
    return found


def test_busy_frameworks_give_way_ten_times_and_end_equal_to_the_bit(lab):
    paths = [lab.folder / name for name in ("torch", "jax", "cupy")]
    ids = [lab.submit("--priority", "low", "--mem", "4G", *TRAIN, p.name, p)[0] for p in paths]
    urgent, hands = lab.process(), [lab.process() for _ in ids]
    try:
        for round in range(10):
            check_all_run(paths)
            urgent("dev = acquire(timeout=20)")
            assert not processes()
            urgent("dev.release()")
            for id, hand in zip(ids, hands, strict=True) if round else ():  # To save time.
                hand.start(f"import gpusession._cli; gpusession._cli.main(['resume', '{id}'])")
            assert not round or not any(hand.result() for hand in hands)
        check_all_run(paths)
        (lab.folder / "stop").touch()
        assert lab.command("wait").returncode == 0
    finally:
        print(*(lab.command("logs", id).stdout[-600:] for id in ids))
    print(lab.command("history").stdout)
    assert [job["parks"] for job in lab.history()[:3]] == [10] * 3
    again = [lab.submit("--mem", "4G", *TRAIN, p.name, p, steps(p))[0] for p in paths]
    assert lab.command("wait").returncode == 0
    assert [weights(lab, id) for id in ids] == [weights(lab, id) for id in again]


def test_a_job_is_resumed_after_its_launcher_and_tracer_were_killed(lab):
    [id] = lab.submit("--mem", "4G", *TRAIN, "cupy", path := lab.folder / "cupy")
    check_all_run([path])
    assert lab.command("park", id, timeout=20).returncode == 0, lab.history()
    assert not processes()
    for process in lab.detached():
        with contextlib.suppress(psutil.Error):
            if "from gpusession._" in " ".join(process.cmdline()):
                process.kill()
    assert lab.command("resume", id, timeout=20).returncode == 0
    check_all_run([path])


HARD_CASES = {
    "managed": """
import cupy
x = cupy.ndarray(2**20, "u1", cupy.cuda.malloc_managed(2**20))
""",
    "shared by PyTorch": """
import torch, torch.multiprocessing
x = torch.zeros(2**24, device="cuda")
handle = torch.multiprocessing.reductions.reduce_tensor(x)
""",
    "shared by CuPy": """
import cupy, subprocess
x = cupy.zeros(2**24, "u1")
handle = cupy.cuda.runtime.ipcGetMemHandle(x.data.ptr)
code = f"import cupy, time; cupy.cuda.runtime.ipcOpenMemHandle({handle}); print(); time.sleep(99)"
subprocess.Popen([sys.executable, "-uc", code], stdout=subprocess.PIPE).stdout.readline()
""",
}


@pytest.mark.parametrize("memory", HARD_CASES)
def test_what_the_driver_cannot_move_is_left_unharmed(lab, memory):
    why = "managed memory" if memory == "managed" else "share GPU memory"
    job = lab.process(prefix=(sys.executable, "-m", "gpusession", "run", "--mem", "4G", "--"))
    job(HARD_CASES[memory])
    assert why in lab.command("park", 1, timeout=20).stderr
    assert job("x[:9] = 1; int(x[:9].sum())") == 9


NOTEBOOK = """
import gpusession, torch
dev = gpusession.acquire("40GiB", park_after="1s")
tensors = [torch.randint(2**31, [2**27], device="cuda") for _ in range({})]
sums, host = [int(t.sum()) for t in tensors], torch.arange(4)
"""


@pytest.mark.filterwarnings("ignore")  # Jupyter's own.
@pytest.mark.parametrize("gibibytes", [1, 30])
def test_a_notebook_is_parked_for_a_whole_gpu_and_finds_its_tensors(lab, gibibytes):
    with contextlib.closing(Kernel(lab)) as kernel:
        assert "error" not in kernel.run(NOTEBOOK.format(gibibytes))
        whole = lab.holder("timeout=60")
        whole("cuda.context(); cuda.alloc(dev.memory - GiB)")
        assert not kernel.client.inspect("tensors", reply=True, timeout=10)["content"]["found"]
        assert "error" not in kernel.run(f"%%parked\ntorch.save(host * 2, '{lab.folder}/host.pt')")
        for code in ("tensors[0].cpu()", "tensors[0]", "torch.cuda.synchronize()"):
            assert "%%parked cell cannot" in kernel.run(f"%%parked\n{code}")["error"]["evalue"]
        outputs = kernel.run(
            "sums == [int(t.sum()) for t in tensors]",
            lambda message: message["msg_type"] == "display_data" and whole.kill(),
        )
        print(outputs["stream"]["text"])
        assert outputs["execute_result"]["data"]["text/plain"] == "True"
