"""The life of a private MPS daemon, with a stand-in for it. `tests/real_gpu` runs the limit."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from gpusession import AcquireTimeoutError, IncompatibleError, ReselectionError
from testbed.lab import TESTBED, eventually, has_ended
from testbed.standin import Gpu

PIPES = "os.environ['CUDA_MPS_PIPE_DIRECTORY']"
LIMIT = "os.environ['CUDA_MPS_PINNED_DEVICE_MEM_LIMIT']"


def with_mps(lab):
    control = lab.folder / "nvidia-cuda-mps-control"
    control.write_text(
        f'#!/bin/sh\nexec {sys.executable} -IS {TESTBED}/standin/mps_control.py "$@"\n'
    )
    control.chmod(0o755)
    lab.env["PATH"] = f"{lab.folder}:{lab.env['PATH']}"
    return lab


def processes_of(pipes):
    """The daemon and its supervisor."""
    found = psutil.process_iter(["environ", "cmdline"])
    return [
        p for p in found if (p.info["environ"] or {}).get("CUDA_MPS_LOG_DIRECTORY") == str(pipes)
    ]


@pytest.fixture
def lab(build):
    """A private daemon is named after its GPUs, so these have UUIDs of their own."""
    lab = with_mps(build(2, seed=os.urandom(8)))
    before = set(Path("/tmp").glob("gpusession-mps-*"))
    yield lab
    lab.close()
    for pipes in set(Path("/tmp").glob("gpusession-mps-*")) - before:
        with contextlib.suppress(FileNotFoundError):  # A parallel test may be removing its own.
            if lab.machine.uuids[0] in (pipes / "starts").read_text():
                eventually(lambda pipes=pipes: not processes_of(pipes))
                shutil.rmtree(pipes)


def starts(pipes):
    return [line.split()[1] for line in Path(pipes, "starts").read_text().splitlines()]


def test_a_race_starts_one_daemon_which_goes_with_its_last_client(lab):
    jobs = [
        lab.process().start(f"dev = acquire('2GiB', devices=[0], mps=True); {PIPES}")
        for _ in range(8)
    ]
    [pipes] = {job.result() for job in jobs}
    uuid = lab.machine.uuids[0]
    assert starts(pipes) == [uuid]
    assert jobs[0](f"{LIMIT}, os.environ['CUDA_VISIBLE_DEVICES']") == (f"{uuid}=2048M", uuid)
    assert jobs[0](f"dev.resize('3GiB'); {LIMIT}") == f"{uuid}=3072M"
    assert jobs[0]("dev.release(); [name for name in os.environ if 'MPS' in name]") == []
    jobs[1]("cuda.context(); dev.release()")  # Its context is still the daemon's client.
    for job in jobs[2:]:
        job.kill()
    assert jobs[1]("time.sleep(1)") is None
    eventually(lambda: len(processes_of(pipes)) == 2)  # A supervisor that lost may be slow to go.
    jobs[1].kill()
    eventually(lambda: not processes_of(pipes))
    jobs[0]("acquire(devices=[0], mps=True)")
    assert starts(pipes) == [uuid] * 2


def test_a_daemon_that_has_lost_its_supervisor_is_adopted(lab):
    first = lab.holder("0.25, devices=[0], mps=True")
    pipes = first(PIPES)
    daemon = psutil.Process(int(Path(pipes, "starts").read_text().split()[0]))
    supervisor = daemon.parent()
    assert supervisor in processes_of(pipes)
    supervisor.send_signal(signal.SIGKILL)
    eventually(lambda: has_ended(supervisor))
    second = lab.holder("0.25, devices=[0], mps=True")
    first.kill()
    second.kill()
    eventually(lambda: not processes_of(pipes))
    assert len(starts(pipes)) == 1


def test_a_running_daemon_is_joined_and_left_running(lab):
    env = lab.env | {"CUDA_MPS_PIPE_DIRECTORY": str(lab.folder)}
    with subprocess.Popen(["nvidia-cuda-mps-control", "-f"], env=env) as daemon:
        try:
            eventually((lab.folder / "nvidia-cuda-mps-control.pid").exists)
            job = lab.holder("0.25, mps=True", CUDA_MPS_PIPE_DIRECTORY=str(lab.folder))
            assert job(PIPES) == str(lab.folder)
            job("dev.release(); time.sleep(0.5)")
            assert daemon.poll() is None
        finally:
            daemon.kill()


def test_run_and_executor(lab):
    limit = f"{lab.machine.uuids[0]}=4096M"
    show = ("sh", "-c", "echo $CUDA_MPS_PINNED_DEVICE_MEM_LIMIT")
    assert lab.command("run", "--mps", "--mem", "4G", *show).stdout == f"{limit}\n"
    for preload in (None, ["json"]):
        pool = f"gpusession.Executor('4G', mps=True, preload={preload})"
        assert lab.process()(f"{pool}.submit(lambda: {LIMIT}).result()") == limit


def test_once_cuda_has_started_the_limit_cannot_be_set_or_changed(lab):
    with pytest.raises(ReselectionError, match="already started"):
        lab.process(CUDA_VISIBLE_DEVICES="0")("cuda.init(); acquire(0.25, mps=True)")
    job = lab.holder("0.25, mps=True", uses=0)
    assert job("acquire(0.25, mps=True) is dev")
    with pytest.raises(ReselectionError, match="only once"):
        job("dev.resize(0.5)")


def test_a_limit_that_would_not_be_in_force_is_refused(lab):
    job = lab.process(STANDIN_IGNORES_MPS="1")
    with pytest.raises(IncompatibleError, match="no limit would be in force"):
        job("acquire(0.25, mps=True)")
    assert (lab.leases(), job("[name for name in os.environ if 'CUDA' in name]")) == ([], [])


@pytest.mark.parametrize(
    ("gpu", "options", "words"),
    [
        (Gpu(), None, "not on the PATH"),
        (Gpu(), {"driver": "470.1"}, "470.1"),
        (Gpu(capability=(6, 1)), {}, "7.0"),
    ],
)
def test_what_is_missing_is_said_before_any_waiting(build, gpu, options, words):
    lab = build(gpu) if options is None else with_mps(build(gpu, **options))
    lab.holder()
    with pytest.raises(IncompatibleError, match=words):
        lab.process(**{"PATH": "/nowhere"} if options is None else {})("acquire(0.25, mps=True)")


def test_a_failed_request_for_mps_leaves_the_session_as_it_was(lab):
    job = lab.holder("'4GiB'", STANDIN_IGNORES_MPS="1")
    with pytest.raises(IncompatibleError):
        job("acquire('8GiB', mps=True)")
    assert job("dev.memory, [name for name in os.environ if 'CUDA_MPS' in name]") == (2**32, [])


def test_a_child_does_not_keep_its_parents_limit(lab):
    parent = lab.holder("'2GiB', mps=True", uses=0)
    child = lab.process(**parent("dev.release(); dict(os.environ)"))
    assert child(f"acquire('10GiB'); {LIMIT}").endswith("=10240M")


def test_cards_that_are_too_old_for_the_limit_are_passed_over(build):
    lab = with_mps(build(Gpu(capability=(6, 1)), Gpu(), seed=os.urandom(8)))
    assert lab.holder("0.5, mps=True")("dev.index") == 1


def test_only_a_daemon_that_is_alive_makes_the_pin_a_uuid(lab):
    pipes = {"CUDA_MPS_PIPE_DIRECTORY": str(lab.folder)}

    def pin():
        return lab.holder("0.1, devices=[1]", **pipes)("os.environ['CUDA_VISIBLE_DEVICES']")

    assert pin() == "1"
    with subprocess.Popen(["nvidia-cuda-mps-control", "-f"], env=lab.env | pipes) as daemon:
        try:
            eventually((lab.folder / "nvidia-cuda-mps-control.pid").exists)
            assert pin() == lab.machine.uuids[1]
        finally:
            daemon.kill()
    assert pin() == "1"


def test_clients_of_one_server_share_an_exclusive_card(lab):
    lab.machine.set_mode(0, "exclusive")
    request = "0.25, devices=[0], timeout=0"
    first = lab.holder(request)
    first("acquire(mps=True); cuda.context()")
    clients = [first, lab.holder(f"{request}, mps=True")]
    assert len({client(PIPES) for client in clients}) == 1
    first("dev.release()")
    clients.append(lab.holder(f"{request}, mps=True"))
    with pytest.raises(AcquireTimeoutError, match="EXCLUSIVE"):
        lab.holder(request)
    for client in clients:
        client.kill()
    lab.holder(request.replace("timeout=0", "timeout=30"))
    with pytest.raises(AcquireTimeoutError, match="EXCLUSIVE"):
        lab.holder(f"{request}, mps=True")


def test_a_platforms_limit_is_never_raised(lab):
    platform = {"CUDA_VISIBLE_DEVICES": "0", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=6144M"}
    assert lab.holder("mps=True", **platform)(LIMIT) == f"{lab.machine.uuids[0]}=6144M"
