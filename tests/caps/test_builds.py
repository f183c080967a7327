"""A build that is certain to fail is refused before the job starts; a doubtful one warns.

The packages here hold only the files that the check reads. `tests/frameworks` reads real wheels.
"""

import sys

import pytest

from gpusession import IncompatibleError
from gpusession._boot._gpusession_builds import judge, read
from testbed.standin import Gpu

AMPERE, TURING = Gpu(name="RTX 3090"), Gpu(name="RTX 2080", capability=(7, 5))


def write_torch(site, cuda, *codes):
    package = site / "torch"
    (package / "include/ATen/cuda").mkdir(parents=True)
    (package / "__init__.py").write_text("raise SystemExit('it was imported')")
    (package / "version.py").write_text(f"__version__ = '1.5'\ncuda = {cuda!r}\n")
    flags = ";".join(f"-gencode;arch=compute_{code.split('_')[1]},code={code}" for code in codes)
    (package / "include/ATen/cuda/CUDAConfig.h").write_text(f'#define NVCC_FLAGS_EXTRA "{flags}"\n')


def with_torch(lab, cuda, *codes):
    write_torch(lab.folder, cuda, *codes)
    lab.env["PYTHONPATH"] = f"{lab.folder}:{lab.env['PYTHONPATH']}"
    return lab


@pytest.mark.parametrize(
    ("cuda", "codes", "capability", "driver", "outcome"),
    [
        ("10.0", ["sm_70", "compute_70"], (8, 6), (12, 4), "refuse"),
        ("10.0", ["sm_70"], (7, 5), (12, 4), None),
        ("10.2", [], (7, 5), (10, 1), "refuse"),
        ("11.0", ["sm_80"], (8, 6), (12, 4), None),
        ("11.3", ["sm_86"], (8, 0), (12, 4), "refuse"),
        ("11.7", ["sm_86", "compute_86"], (9, 0), (12, 4), "warn"),
        ("11.7", [], (8, 9), (12, 4), None),
        ("11.7", [], (9, 0), (12, 4), "warn"),
        ("12.4", ["sm_90", "sm_90a"], (12, 0), (13, 0), "refuse"),
        ("12.8", ["sm_100a"], (10, 3), (13, 0), "refuse"),
        ("12.8", ["sm_120"], (12, 1), (12, 2), None),
        ("12.8", ["sm_90"], (9, 0), (11, 8), "refuse"),
        ("13.0", [], (7, 0), (13, 0), "refuse"),
        ("10.0", ["sm_70"], (13, 0), (14, 0), None),
        ("14.0", [], (9, 0), (14, 0), None),
        ("12.4", ["sm_90"], None, None, None),
        (None, [], (8, 6), (12, 4), None),
    ],
)
def test_builds_against_cards_and_drivers(tmp_path, cuda, codes, capability, driver, outcome):
    write_torch(tmp_path, cuda, *codes)
    verdict = judge(read("torch", str(tmp_path)), "card", capability, driver)
    assert (verdict and ("refuse" if verdict[0] else "warn")) == outcome


@pytest.mark.parametrize("name", ["torch", "tensorflow", "jax", "cupy"])
def test_an_unknown_build_is_never_refused(tmp_path, name):
    assert judge(read(name, str(tmp_path)), "card", (8, 6), (9, 0)) is None


def test_placement_skips_the_cards_that_a_known_framework_cannot_use(build):
    lab = with_torch(build(AMPERE, TURING), "10.2", "sm_75")
    assert lab.holder("0.25, backend='torch'")("dev.index") == 1
    show = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'], flush=True)\nimport torch"
    assert lab.command("run", "--mem", "0.25", sys.executable, "-c", show).stdout == "1\n"


def test_a_refusal_names_build_card_and_fix_wherever_it_comes(build):
    lab = with_torch(build(AMPERE), "10.2", "sm_75")
    pattern = (
        r"(?s)PyTorch 1.5 \(CUDA 10.2.*RTX 3090 \(compute capability 8.6\).*CUDA 11.1 or later"
    )
    with pytest.raises(IncompatibleError, match=pattern):
        lab.holder("backend='torch'")
    assert lab.leases() == []
    with pytest.raises(IncompatibleError, match=pattern):
        lab.holder("0.25")("import torch")
    early = lab.command(
        "run", "--mem", "0.25", sys.executable, "-c", "print('begun')\nimport torch"
    )
    assert early.returncode == 125
    assert early.stdout == ""
    late = lab.command("run", "--mem", "0.25", sys.executable, "-c", "__import__('torch')")
    assert "IncompatibleError: PyTorch 1.5" in late.stderr


def test_a_doubt_warns_and_the_setting_turns_the_check_off(build):
    lab = with_torch(build(Gpu(capability=(9, 0)), cuda=11080), "11.7", "sm_86", "compute_86")
    doubted = lab.command("run", sys.executable, "-c", "import torch")
    assert "must compile it first" in doubted.stderr
    lab = with_torch(build(AMPERE), "10.2", "sm_75")
    unchecked = lab.command("run", sys.executable, "-c", "import torch", GPUSESSION_CHECK="off")
    assert "it was imported" in unchecked.stderr


def test_a_cpu_build_is_refused_as_a_backend(build):
    with pytest.raises(IncompatibleError, match="CPU only"):
        with_torch(build(1), None).holder("backend='torch'")


def test_a_gpu_error_leaves_a_block_with_a_note_and_otherwise_as_it_was(build):
    lab = build(1)
    job = lab.process()
    job("""
        import traceback
        def fail(error):
            try:
                with acquire("8GiB"), acquire():
                    cuda.context()
                    raise error
            except Exception as caught:
                frames = [frame.name for frame in traceback.extract_tb(caught.__traceback__)]
                return caught is error, frames, getattr(caught, "__notes__", [])
    """)
    cublas = (
        "fail(RuntimeError('CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate'))"
    )
    same, frames, [note] = job(
        "acquire('8GiB'); cuda.context(); block = cuda.alloc(7 * GiB)\n" + cublas
    )
    assert same is True
    assert frames == ["fail"]
    assert "uses 7.5 GiB of its 8.0 GiB budget" in note
    assert "Likely cause: own_out_of_memory" in note
    job("cuda.free(block)")
    lab.outsider(0, 22 * 2**30 + 2**29)
    assert "Likely cause: gpu_contention" in job(cublas)[2][0]
    assert job("fail(KeyError('gpu'))")[2] == []
    loader = "fail(RuntimeError('DataLoader worker (pid 7) is killed by signal: Bus error.'))"
    assert "Likely cause: shared_memory" in job(loader)[2][0]


@pytest.mark.parametrize(
    ("written", "cuda"),
    [("64_112", [11, 2]), ("64_100", [10, 0]), ("64_12", [12]), ("11.8", [11, 8]), ("64", None)],
)
def test_tensorflows_cuda_version_is_plausible_or_unknown(tmp_path, written, cuda):
    platform = tmp_path / "tensorflow/python/platform"
    platform.mkdir(parents=True)
    info = f"build_info = {{'cuda_version': '{written}', 'is_cuda_build': True}}"
    (platform / "build_info.py").write_text(info)
    build = read("tensorflow", str(tmp_path))
    assert build["cuda"] == cuda
    assert judge(build, "card", (7, 5), (12, 4)) is None


def test_a_job_is_judged_by_the_driver_library_that_it_loads(build):
    lab = with_torch(build(AMPERE, cuda=11040), "12.4", "sm_86")
    job = f"{sys.executable} -c 'import torch'"
    assert "IncompatibleError" in lab.command("run", "sh", "-c", job).stderr
    newer = lab.command("run", "sh", "-c", f"export STANDIN_COMPAT_CUDA=12040; {job}")
    assert "it was imported" in newer.stderr
