"""``gpusession doctor`` on the stand-in driver. The heavier suites give it real frameworks."""

import json
import venv

import pytest

from testbed.standin import GiB, Gpu, MiB
from tests.caps.test_builds import AMPERE, TURING, with_torch


def doctor(lab, *arguments, **settings):
    """Run `gpusession doctor`, and return its exit code and its evidence by severity and cause."""
    done = lab.command("doctor", "--json", *arguments, **settings)
    assert done.stderr == ""
    found = {}
    for finding in json.loads(done.stdout)["findings"]:
        assert finding["fix"]
        key = f"{finding['severity']} {finding['cause']}"
        found[key] = found.get(key, "") + finding["evidence"]
    return done.returncode, found


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Return a Python with no packages, so that only the machine can be at fault."""
    venv.create(folder := tmp_path_factory.mktemp("bare"), symlinks=True)
    return str(folder / "bin/python")


def test_a_healthy_machine(build, bare):
    lab = build(2)
    lab.holder("0.5, label='bert'")
    done = lab.command("doctor", "--python", bare)
    assert done.returncode == 0
    for text in ("driver 580.95.05", '"bert"', "capability 8.6", "No problem was found."):
        assert text in done.stdout


@pytest.mark.parametrize(
    ("gpus", "options", "visible", "finding", "text"),
    [
        ([Gpu()], {"init_error": 18}, None, "error driver_mismatch", "version mismatch"),
        ([Gpu()], {}, "", "error visibility", "leaves no GPU"),
        ([Gpu()], {}, "0,0", "error visibility", "'0,0'"),
        ([Gpu()] * 2, {}, "0,7,1", "warning visibility", "only the first 1"),
        ([Gpu(), Gpu(name="fast", speed=1)], {}, "0", "warning visibility", "means GPU 1"),
        ([Gpu(mode="prohibited")], {}, None, "error exclusive_mode", "PROHIBITED"),
        ([Gpu(), Gpu(lost=True)], {}, None, "warning machine_fault", "GPU is lost"),
        ([Gpu()], {"cuda_error": 999}, None, "error machine_fault", "cuInit returned 999"),
        ([Gpu()], {"cuda_error": 803}, None, "error driver_mismatch", "cuInit returned 803"),
    ],
)
def test_faults_of_the_machine(build, bare, gpus, options, visible, finding, text):
    settings = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    code, found = doctor(build(*gpus, **options), "--python", bare, **settings)
    assert code == int(finding.startswith("error"))
    assert list(found) == [finding]
    assert text in found[finding]


def test_a_slurm_job_without_a_gpu(build):
    found = doctor(build(1), SLURM_JOB_ID="1", SLURMD_NODENAME="gpu07")[1]
    assert "was given no GPU" in found["error visibility"]


def test_a_container_without_gpus(build, bare):
    assert build(1, init_error=9).process()(f"""
        from unittest import mock
        from gpusession._doctor import examine
        no_devices = mock.patch("glob.glob", return_value=[])
        with mock.patch("gpusession._ledger.location.in_container"), no_devices:
            [finding] = examine({bare!r}, 30).findings
        finding.cause, "--gpus all" in finding.fix
    """) == ("visibility", True)


def test_a_full_machine_is_a_finding_and_not_a_hang(build):
    lab = with_torch(build(1), "12.4", "sm_86")
    outsider = lab.outsider(0, 23 * GiB + 200 * MiB)
    code, found = doctor(lab)
    assert code == 1
    assert f"pid {outsider.pid}" in found["error gpu_contention"]
    assert "No matrix product was run" in found["warning gpu_contention"]


def test_a_ledger_that_cannot_be_used(build):
    lab = build(1)
    lab.ledger.touch()
    assert "cannot be used" in doctor(lab)[1]["error gpu_contention"]


def test_a_hanging_framework_is_a_finding_and_leaves_nothing(build):
    lab = with_torch(build(AMPERE, TURING), "10.2", "sm_75")
    (lab.folder / "torch/__init__.py").write_text("import time; time.sleep(600)")
    code, found = doctor(lab, "--timeout", "2")
    assert code == 1
    assert lab.leases() == []
    assert "within 2 s" in found["error library_mismatch"]
    assert "RTX 3090" in found["warning arch_mismatch"]


def test_packages_that_overwrite_each_other(build):
    lab = build(1)
    for name in ("cupy_cuda11x-12.0", "cupy_cuda12x-13.0"):
        (lab.folder / f"{name}.dist-info").mkdir()
    found = doctor(lab, PYTHONPATH=f"{lab.folder}:{lab.env['PYTHONPATH']}")[1]
    assert "cupy_cuda11x 12.0 and cupy_cuda12x 13.0" in found["warning library_mismatch"]


@pytest.mark.parametrize("python", ["/no/such/python", "true"])
def test_a_bad_interpreter_gets_one_line(build, python):
    done = build(1).command("doctor", "--python", python)
    assert done.returncode == 2
    assert len(done.stderr.splitlines()) == 1
    assert python in done.stderr
