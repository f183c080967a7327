"""Each test has its own installation of a release, which is taken from the git history."""

import copy
import functools
import shutil
import subprocess
import sys

import pytest

from testbed.lab import ROOT

from .releases import FIRST, SECOND, TODAY

PACKAGES = {FIRST: ["gpusession"], SECOND: ["gpusession", "hydra_plugins"]}


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    """`unpacked(release)` gives a folder with its packages, which are compiled only once."""

    @functools.cache
    def unpacked(release):
        command = ["git", "-C", ROOT, "archive", release, *PACKAGES[release]]
        archive = subprocess.run(command, capture_output=True)
        if archive.returncode != 0:
            pytest.skip(f"this checkout has no git history, so {release} cannot be installed")
        site = tmp_path_factory.mktemp(release)
        subprocess.run(["tar", "-x", "-C", site], input=archive.stdout, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", site], check=True)
        return site

    return unpacked


@pytest.fixture
def site(unpacked, folder):
    """`site(release)` gives the folder in which this test has that release installed."""

    @functools.cache
    def site(release):
        return shutil.copytree(unpacked(release), folder / release)

    return site


@pytest.fixture
def using(site, folder, monkeypatch):
    """`using(SECOND, lab)` or `using(TODAY, lab)` gives the settings that select the code."""
    monkeypatch.chdir(folder)  # In the checkout, `python -m gpusession` would find today's code.

    def using(version, lab):
        home = ROOT if version == TODAY else site(version)
        settings = {"PYTHONPATH": f"{home}:{lab.env['PYTHONPATH']}"}
        found = lab.run("-c", "import gpusession; print(gpusession.__file__)", **settings).stdout
        assert found == f"{home}/gpusession/__init__.py\n"
        return settings

    return using


@pytest.fixture
def view(using):
    """`view(SECOND, lab)` gives the same machine and store, where every process has that code."""

    def view(version, lab):
        seen = copy.copy(lab)  # It shares the list of processes, so closing the lab ends them all.
        seen.env = lab.env | using(version, lab)
        return seen

    return view
