"""The release that today's code must stay compatible with, taken from the git history."""

import subprocess

import pytest

from testbed.lab import ROOT

RELEASE = "8493615"


@pytest.fixture
def release(folder):
    """A folder in which that release is installed."""
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", RELEASE, "gpusession"], capture_output=True
    )
    if archive.returncode != 0:
        pytest.skip(f"this checkout has no git history, so release {RELEASE} cannot be installed")
    site = folder / "release"
    site.mkdir()
    subprocess.run(["tar", "-x", "-C", site], input=archive.stdout, check=True)
    return site


@pytest.fixture
def using(release, folder, monkeypatch):
    """`using("release", lab)` or `using("today", lab)` gives the settings that select the code."""
    monkeypatch.chdir(folder)  # In the checkout, `python -m gpusession` would find today's code.

    def using(version, lab):
        home = {"release": release, "today": ROOT}[version]
        settings = {"PYTHONPATH": f"{home}:{lab.env['PYTHONPATH']}"}
        found = lab.run("-c", "import gpusession; print(gpusession.__file__)", **settings).stdout
        assert found == f"{home}/gpusession/__init__.py\n"
        return settings

    return using
