"""``hydra/launcher=gpusession``, with the real Hydra and its own suites for launchers."""

import signal
import subprocess
import sys

import pytest
from hydra.core.plugins import Plugins
from hydra.test_utils import launcher_common_tests as suites

from testbed.lab import ROOT, eventually
from testbed.standin import GiB, MiB

Plugins.instance()  # Its suites put back the registry as they find it, so it must be complete.

SWEEP = "-m", "hydra/launcher=gpusession"
PROGRAM = """
import hydra, os, sys, time, gpusession
from testbed.capped import need

@hydra.main(version_base=None)
def train(config):
    if "sleep" in config:
        time.sleep(600)
    config.size or os.kill(os.getpid(), 9)
    need(config.size)
    print("ran", config.size, gpusession.current().memory, os.getpid())
    return sys.stdin

train()
"""


@pytest.fixture
def simulated(folder, monkeypatch):
    monkeypatch.setenv("GPUSESSION_SIMULATE", "2x8GiB")
    monkeypatch.setenv("GPUSESSION_DIR", str(folder / "ledger"))
    monkeypatch.setenv("GPUSESSION_STATE", str(folder / "state"))


#: Hydra's own suites give this warning in each job, and a job has the filters of the test.
old_working_folder = pytest.mark.filterwarnings("ignore:Future Hydra versions will no longer")


@old_working_folder
@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize(("launcher_name", "overrides"), [("gpusession", [])])
class TestLauncher(suites.LauncherTestSuite):
    pass


@old_working_folder
@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize(
    ("launcher_name", "overrides"),
    [("gpusession", ["hydra/sweeper=basic", "hydra.sweeper.max_batch_size=2"])],
)
class TestBatches(suites.BatchedSweeperTestSuite):
    pass


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize(("task_launcher_cfg", "extra_flags"), [({}, list(SWEEP))])
class TestIntegration(suites.IntegrationTestSuite):
    pass


@pytest.fixture
def lab(build):
    lab = build(1)
    (lab.folder / "train.py").write_text(PROGRAM)
    return lab


def sweep(lab, *overrides):
    return lab.run("train.py", *SWEEP, *overrides, cwd=lab.folder)


def test_each_job_has_a_process_and_a_lease_and_a_failure_costs_no_other(lab):
    done = sweep(lab, "hydra.launcher.mem=6G", "+size=1,9,0,2,3")
    ran = [line.split() for line in done.stdout.splitlines() if line.startswith("ran")]
    assert sorted((int(size), int(memory)) for _, size, memory, _ in ran) == [
        (size, 6 * GiB) for size in (1, 2, 3)
    ]
    assert (done.returncode, len({pid for *_, pid in ran}), lab.machine.refusals) == (1, 3, 0)
    assert "Job #1 has failed: OutOfMemoryError" in done.stdout
    assert "Job #2 has failed: GpuSessionError" in done.stdout
    assert "need(config.size)" in done.stderr
    assert "need(config.size)" in next(lab.folder.glob("multirun/*/*/1/train.log")).read_text()
    assert [(job["label"], job["state"]) for job in lab.history()] == [
        ("train", state) for state in ("done", "failed", "failed", "done", "done")
    ]


def test_auto_retries_and_remembers_each_set_of_overrides(lab):
    for _ in range(2):
        assert sweep(lab, "hydra.launcher.mem=auto", "+size=1,4").returncode == 0
    jobs = lab.history()
    assert [job["attempts"] > 1 for job in jobs] == [False, True, False, False]
    assert jobs[2]["memory"] < 2 * GiB + 500 * MiB < jobs[3]["memory"] < 6 * GiB


def test_a_jobs_log_says_that_it_has_failed_only_when_no_retry_follows(lab):
    sweep(lab, "hydra.launcher.mem=auto", "hydra.launcher.max_workers=1", "+size=1,4,99")
    logs = [path.read_text() for path in sorted(lab.folder.glob("multirun/*/*/*/train.log"))]
    assert ["is retried with more" in log for log in logs] == [False, True, True]
    assert [log.count("The job has failed") for log in logs] == [0, 0, 1]


def test_options_can_differ_by_job_and_the_config_cannot_move_the_pin(lab):
    pin = "+hydra.job.env_set.CUDA_VISIBLE_DEVICES=7"
    done = sweep(lab, "hydra.launcher.mem='${oc.select:room,1G}'", "+room=3G,5G", "+size=1", pin)
    assert (done.returncode, "is left out of hydra.job.env_set" in done.stderr) == (0, True)
    assert sorted(job["memory"] for job in lab.history()) == [3 * GiB, 5 * GiB]


def test_a_bad_option_names_itself_and_runs_nothing(lab):
    done = sweep(lab, "hydra.launcher.mem=lots", "+size=1")
    assert (done.returncode, "lots" in done.stderr, "ran" in done.stdout) == (1, True, False)


def test_ctrl_c_ends_every_job(lab):
    words = sys.executable, "train.py", *SWEEP, "+sleep=1,2,3"
    with subprocess.Popen(words, env=lab.env, cwd=lab.folder, stderr=subprocess.DEVNULL) as program:
        try:
            eventually(lambda: lab.leases() and lab.status()["queue"])
            program.send_signal(signal.SIGINT)
            program.wait(30)
        finally:
            program.kill()
    assert lab.leases() == lab.status()["queue"] == []


def test_other_hydra_programs_do_not_pay_for_the_plug_in(lab):
    code = """
import sys
from hydra.core.plugins import Plugins
Plugins.instance()
print([name for name in sys.modules if "gpusession" in name])
"""
    assert lab.run("-c", code).stdout == "['hydra_plugins.gpusession_launcher']\n"


def test_the_example(lab):
    words = ROOT / "examples/hydra_train.py", *SWEEP, "hydra.launcher.mem=0.25", "lr=0.1,0.3,1"
    done = lab.run(*words, cwd=lab.folder, GPUSESSION_SIMULATE="2x24GiB")
    assert (done.returncode, done.stdout.count("accuracy")) == (0, 3)


def test_the_history_tells_jobs_apart_by_their_overrides(lab):
    assert sweep(lab, "hydra.launcher.mem=6G", "+size=1,2").returncode == 0
    assert [job["arguments"] for job in lab.history()] == ["+size=1", "+size=2"]
