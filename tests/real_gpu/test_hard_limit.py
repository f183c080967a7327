"""The driver's own limit, on a real card."""

import subprocess
import sys
import time

import psutil

from testbed.lab import eventually
from testbed.standin import GiB, MiB

from .card import FILL, FRAMEWORKS, processes

RAW = """
import ctypes, glob, site
wheels = (glob.glob(f"{folder}/nvidia/*/lib/libcudart.so.*") for folder in site.getsitepackages())
runtime = ctypes.CDLL(next(found for found in wheels if found)[0])
pointer, taken = ctypes.c_void_p(), 0
while taken < 6 * 2**30 and runtime.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(2**25)) == 0:
    taken += 2**25
"""
NUMBA = """
import numba.cuda
blocks = []
try:
    while len(blocks) < 96:
        blocks.append(numba.cuda.device_array(2**26, "uint8"))
except Exception:
    pass
"""


def mps_processes():
    return [
        p
        for p in psutil.process_iter(["cmdline"])
        if any("cuda-mps" in word or "mps_supervisor" in word for word in p.info["cmdline"] or ())
    ]


def test_everything_in_a_process_stops_below_the_budget_and_nothing_is_left(lab):
    two = (
        FILL
        + FRAMEWORKS["torch"]
        + "fill(); kept = blocks"
        + FRAMEWORKS["cupy"]
        + """
try:
    fill()
except cupy.cuda.runtime.CUDARuntimeError:
    pass
"""
    )
    jobs = {
        name: lab.process().start("dev = acquire('4GiB', mps=True)" + code)
        for name, code in {"cudaMalloc": RAW, "Numba": NUMBA, "PyTorch and CuPy": two}.items()
    }
    for name, job in jobs.items():
        job.result()
        print(f"{name} under MPS: {processes()[job.pid] / MiB} MiB")
        assert 3.5 * GiB < processes()[job.pid] < 4 * GiB
        assert job("time.sleep(1.1); dev.usage().current") == processes()[job.pid]
        assert "gpusession:" not in job.said
    assert sum("mps-control" in " ".join(p.info["cmdline"]) for p in mps_processes()) == 1
    assert [outsider["kind"] for outsider in lab.status()["gpus"][0]["outsiders"]] == ["service"]
    for job in jobs.values():
        job.kill()
    eventually(lambda: not mps_processes() and not processes())


def test_run_with_mps_and_strict_without(lab):
    held = lab.command("run", "--mps", "--mem", "4G", sys.executable, "-c", RAW + "print(taken)")
    assert 3 * GiB < int(held.stdout) < 4 * GiB
    ended = lab.command(
        "run", "--strict", "--mem", "4G", sys.executable, "-c", RAW + "import time; time.sleep(60)"
    )
    assert ended.returncode < 0
    assert "over its budget" in ended.stderr
    eventually(lambda: not mps_processes())


def test_a_live_daemon_is_told_from_what_a_killed_one_leaves(lab):
    pipes = dict.fromkeys(("CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"), str(lab.folder))
    (job := lab.process(**pipes))("from gpusession._caps.driver import finds_mps")
    assert not job("finds_mps()")
    with subprocess.Popen(["nvidia-cuda-mps-control", "-f"], env=lab.env | pipes) as daemon:
        try:
            eventually(lambda: job("finds_mps()"), within=10)
            time.sleep(1)
            assert job("finds_mps()")
        finally:
            daemon.kill()
    assert (lab.folder / "control").exists()
    assert not job("finds_mps()")


def test_a_platforms_limit_is_the_budget_and_is_in_force(lab):
    job = lab.holder("mps=True", CUDA_MPS_PINNED_DEVICE_MEM_LIMIT="0=3072M")
    assert job("dev.memory") == 3 * GiB
    assert 2 * GiB < job(RAW + "taken") < 3 * GiB
    job.kill()
    eventually(lambda: not mps_processes())
