"""Ordinary programs give the same result, output and files under gpusession as they do alone."""

import functools
import sys
from importlib import metadata

import pytest

from .launching import PROGRAMS, fresh_copy

NAMES = sorted(path.stem for path in PROGRAMS.glob("*.py") if path.stem != "hydra_app")
#: A program's tests go to one process of pytest-xdist, which then runs it alone only once.
each_program = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in NAMES]
)
needs_hydra = pytest.mark.skipif(
    sys.version_info >= (3, 14) and metadata.version("hydra-core").startswith("1.3."),
    reason="no program of Hydra 1.3 starts on Python 3.14",
)
LAUNCHERS = [
    "run",
    "cold_executor",
    "warm_executor",
    "optuna",
    pytest.param("hydra", marks=needs_hydra),
]


@functools.cache
def alone(name):
    with fresh_copy(name) as program:
        observed = program.alone()
    assert any(line.startswith("result ") for line in observed.stdout.lines)
    return observed


@each_program
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_it_behaves_as_it_does_alone(name, launcher):
    expected = alone(name)
    with fresh_copy(name) as program:
        observed = getattr(program, launcher)()
        assert program.job_states() == ["done"]
    assert observed.stdout == expected.stdout
    assert observed.stderr == expected.stderr
    assert observed.files == expected.files


@each_program
def test_the_log_of_a_submitted_job_has_both_of_its_streams(name):
    stdout, stderr, files = alone(name)
    with fresh_copy(name) as program:
        observed = program.submit()
    log = observed.stdout
    assert sorted(log.lines) == sorted(stdout.lines + stderr.lines)
    assert log.finished_bars == stdout.finished_bars | stderr.finished_bars
    assert observed.files == files


@needs_hydra
@pytest.mark.parametrize("preload", ["[]", "null"])
def test_a_hydra_application_behaves_as_under_the_basic_launcher(preload):
    def sweep(*options):
        with fresh_copy("hydra_app") as program:
            folders = "hydra.sweep.dir=sweep", "hydra.job.chdir=true"
            stdout, stderr, files = program.alone("--multirun", "depth=1,2", *folders, *options)
        # Only these lines and files name the launcher.
        lines = [line for line in stdout.lines if "[HYDRA]" not in line]
        of_jobs = {n: files[n] for n in files if not n.endswith(("hydra.yaml", "multirun.yaml"))}
        return lines, stderr, of_jobs

    ours = "hydra/launcher=gpusession", "hydra.launcher.max_workers=1"
    assert sweep(*ours, f"hydra.launcher.preload={preload}") == sweep()
