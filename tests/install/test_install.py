"""As a user gets it: in a new environment, away from the checkout."""

import os
import re
import subprocess
import sys

import pytest

from testbed.lab import ROOT

pytestmark = pytest.mark.timeout(900)

PROGRAM = """
import os, subprocess, sys, gpusession
home = os.path.dirname(gpusession.__file__)
assert "site-packages" in home and os.path.exists(os.path.join(home, "py.typed"))
with gpusession.acquire(mem=0.5) as dev:
    child = "import sys; print('_gpusession_boot' in sys.modules)"
    print(dev.device, subprocess.check_output([sys.executable, "-c", child], text=True))
"""


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def new_python(folder):
    call(sys.executable, "-m", "venv", folder / "env")
    return folder / "env/bin/python"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_once_installed(build, tmp_path, source):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        [package] = tmp_path.glob("*.whl")
    python = new_python(tmp_path)
    call(python, "-m", "pip", "install", "-q", package)
    assert call(python, "-c", PROGRAM, cwd=tmp_path, env=build(1).env).split() == ["cuda:0", "True"]
    assert "GPU 0" in call(python.with_name("gpusession"), "status", cwd=tmp_path, env=build(1).env)


def test_the_readme_sweep_sets_itself_up(tmp_path):
    call("git", "clone", "-q", ROOT, tmp_path / "clone")
    env = os.environ | {"GPUSESSION_DIR": str(tmp_path / "ledger"), "CUDA_VISIBLE_DEVICES": ""}
    env["GPUSESSION_STATE"] = str(tmp_path / "state")
    command = new_python(tmp_path), "tasks.py", "demo"
    output = call(*command, cwd=tmp_path / "clone", env=env, stderr=subprocess.STDOUT)
    assert "Using simulated GPUs" in output
    assert re.search("[1-4] waiting for room", output)
    assert output.count("finished with accuracy") == 8
