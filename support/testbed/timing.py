"""Timing and reporting, for the benchmarks."""

import compileall
import contextlib
import functools
import os
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

from testbed.lab import ROOT, Lab
from testbed.standin import Machine

#: The commits that have been released, oldest first.
RELEASES = ("8493615", "46dd17f")
TODAY = "today"

#: The least that any picker with a lock must do.
BASELINE = """
import filelock, pynvml
pynvml.nvmlInit()
for index in range(pynvml.nvmlDeviceGetCount()):
    pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(index))
"""
CLAIM = "import gpusession; gpusession.acquire(0.1)"

_MEASURE_WIDTH, _COLUMN_WIDTH = 66, 10


@contextlib.contextmanager
def installed_versions():
    """Install each release and today's code alike, with bytecode, and give their folders by name.

    A release comes from the git history, or from the folder that ``GPUSESSION_RELEASES`` names,
    which holds ``COMMIT/gpusession``. One that is in neither is left out.

    Meanwhile it leaves the checkout, where ``python -m`` and ``-c`` would always find today's code.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, sites = Path(name), {}
        folder.chmod(0o755)  # As root, the crowd's processes become other users.
        for release in RELEASES:
            if _extract(release, folder / release):
                sites[release] = folder / release
            else:
                print(f"Release {release} is skipped, since it is not in the git history.")
        sites[TODAY] = folder / TODAY
        bytecode = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "gpusession", sites[TODAY] / "gpusession", ignore=bytecode)
        compileall.compile_dir(folder, quiet=1)
        before = Path.cwd()
        os.chdir(folder)
        try:
            yield sites
        finally:
            os.chdir(before)


def _extract(release, site):
    if given := os.environ.get("GPUSESSION_RELEASES"):
        source = Path(given, release, "gpusession")
        if source.is_dir():
            shutil.copytree(source, site / "gpusession")
            return True
    if not shutil.which("git"):
        return False
    argv = ["git", "-C", ROOT, "archive", release, "gpusession"]
    archive = subprocess.run(argv, capture_output=True)
    if archive.returncode != 0:
        return False
    site.mkdir()
    subprocess.run(["tar", "-x", "-C", site], input=archive.stdout, check=True)
    return True


@contextlib.contextmanager
def lab_with(gpus, site=None, **options):
    """A lab on these stand-in GPUs, or with None on the real driver.

    Its processes import gpusession from the folder *site*, if one is given. *options* describe the
    stand-in machine.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with contextlib.closing(Lab(folder, gpus and Machine(folder, gpus, **options))) as lab:
            if site:
                lab.env["PYTHONPATH"] = f"{site}:{lab.env['PYTHONPATH']}"
                imported = lab.run("-c", "import gpusession; print(gpusession.__file__)").stdout
                assert imported.startswith(str(site)), f"it would measure {imported}"
            yield lab


@contextlib.contextmanager
def labs_with(gpus, sites):
    """A lab of its own for each version, by name."""
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(lab_with(gpus, site)) for name, site in sites.items()}


@contextlib.contextmanager
def lab_on_first_gpu(site=None):
    """A lab on the real driver that sees one GPU, whose name is reported."""
    with lab_with(None, site) as lab:
        gpu = lab.status()["gpus"][0]
        lab.env["CUDA_VISIBLE_DEVICES"] = gpu["uuid"]
        report("GPU", gpu["name"])
        yield lab


def take_turns(measures, rounds):
    """Call each function once in each round, and give the list of its results by its name.

    Each round starts with the next function, so that noise and order affect them all alike.
    """
    names, results = list(measures), {name: [] for name in measures}
    for _ in range(rounds):
        for name in names:
            results[name].append(measures[name]())
        names.append(names.pop(0))
    return results


def medians(results):
    return {name: statistics.median(values) for name, values in results.items()}


def cold_time(lab, code):
    """The milliseconds that *code* takes in a new interpreter."""
    timed = f"import time; t = time.perf_counter()\n{code}\nprint(time.perf_counter() - t)"
    done = lab.run("-c", timed, cwd=lab.folder)  # In the checkout, it would import the checkout.
    assert done.returncode == 0, done.stderr
    return float(done.stdout.split()[-1]) * 1000


def cold(lab, programs, rounds=41):
    """The median milliseconds that each program's code takes in a new interpreter, taking turns."""
    measures = {name: functools.partial(cold_time, lab, code) for name, code in programs.items()}
    take_turns(measures, 1)  # This fills the disk's cache.
    return medians(take_turns(measures, rounds))


def report(measure, value):
    print(f"{measure:<{_MEASURE_WIDTH}} {value}", flush=True)


def print_heading(title, versions):
    """Print the heading of the rows that `compare` prints."""
    ratios = [f"/{version}" for version in versions if version != TODAY]
    print()
    report(title, "".join(f"{name:>{_COLUMN_WIDTH}}" for name in [*versions, *ratios]))


def compare(measure, values, digits=2):
    """Print each version's value, and then today's divided by each release's."""
    cells = [f"{value:.{digits}f}" for value in values.values()]
    for version, value in values.items():
        if version != TODAY:
            cells.append(f"{values[TODAY] / value:.2f}x" if value else "-")
    report(measure, "".join(f"{cell:>{_COLUMN_WIDTH}}" for cell in cells))
