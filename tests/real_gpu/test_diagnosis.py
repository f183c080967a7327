"""Real failures, provoked on a real card, are named rightly."""

import json
from concurrent.futures import ThreadPoolExecutor

from testbed import wrong_cublas
from tests.doctor.test_doctor import doctor

from .card import FRAMEWORKS

TORCH = FRAMEWORKS["torch"]
FORK = """
import os
product()
if os.fork() == 0:
    product()
os.wait()
"""
BAD_INDEX = """
import gpusession
with gpusession.acquire("4GiB"):
    print(torch.ones(4, device="cuda")[torch.tensor([9], device="cuda")])
"""
OVER_THE_CAP = "import gpusession\nwith gpusession.acquire('4GiB'):\n    block(2**33)"
#: Leaves less than one context and its cuBLAS handle need.
HOG = """
cuda.context()
blocks = []
for size in (GiB, 16 * MiB):
    try:
        while True:
            blocks.append(cuda.alloc(size))
    except cuda.CudaError:
        pass
"""


def named(lab, code, **settings):
    log = lab.run("-c", code, **settings).stderr
    causes = json.loads(lab.command("explain", "--json", stdin=log).stdout)["causes"]
    print(log.strip().splitlines()[-3:], "->", [cause["cause"] for cause in causes])
    return causes[0]["cause"], log


def test_a_healthy_environment_has_no_error(lab):
    done = lab.command("doctor")
    print(done.stdout)
    assert done.returncode == 0
    assert done.stdout.count("is right") >= 3
    assert "PyTorch loaded cuBLAS" in done.stdout
    assert "CUDA starts" in done.stdout


def test_failures_in_a_job(lab):
    cases = {
        "forked_after_init": (TORCH + FORK, {}),
        "visibility": (TORCH + "product()", {"CUDA_VISIBLE_DEVICES": ""}),
        "not_gpu_setup": (TORCH + BAD_INDEX, {}),
        "own_out_of_memory": (TORCH + OVER_THE_CAP, {}),
    }
    with ThreadPoolExecutor() as threads:
        found = list(threads.map(lambda case: named(lab, case[0], **case[1]), cases.values()))
    assert [cause for cause, _ in found] == list(cases)
    for cause, log in found[2:]:
        assert f"Likely cause: {cause}" in log
    assert list(doctor(lab, CUDA_VISIBLE_DEVICES="")[1]) == ["error visibility"]


def test_a_full_card(lab):
    started = lab.process()
    started(TORCH + "a = torch.ones(512, 512, device='cuda'); b = a + a; del b")
    hog = lab.process()
    hog(HOG)
    message = started("try: product()\nexcept RuntimeError as error: text = str(error)\ntext")
    assert "CUBLAS_STATUS_ALLOC_FAILED" in message
    assert lab.command("explain", stdin=message).stdout.count("gpu_contention")
    assert named(lab, TORCH + "product()")[0] == "gpu_contention"
    code, found = doctor(lab)
    assert (code, str(hog.pid) in found["error gpu_contention"]) == (1, True)


def test_a_wrong_cublas_first_on_the_library_path(lab):
    major = lab.run("-c", "import torch; print(torch.version.cuda[:2])").stdout.strip()
    library = wrong_cublas.build(lab.folder, f"libcublas.so.{major}")
    path = f"{library.parent}:{lab.env.get('LD_LIBRARY_PATH', '')}"
    code, found = doctor(lab, LD_LIBRARY_PATH=path)
    print(code, found)
    assert str(library) in " ".join(found.values())
    code, found = doctor(lab, LD_PRELOAD=str(library))
    print(code, found)
    assert (code, str(library) in found["error library_mismatch"]) == (1, True)
