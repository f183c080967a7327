"""``gpusession run`` and ``gpusession status``."""

import json
import os
import sys

import psutil
import pytest
from desk import GPUSESSION, GiB, eventually

RUN = [*GPUSESSION, "run", "--mem", "4G", "--devices", "1", "--"]
START_A_SLEEPER = """
    argv = [sys.executable, "-c", "import time; time.sleep(60)"]
    null = subprocess.DEVNULL
    subprocess.Popen(argv, stdin=null, stdout=null, stderr=null).pid
"""


def test_the_command_is_pinned_capped_and_named_as_the_holder(desk):
    job = desk.process(RUN)
    assert job("os.environ['CUDA_VISIBLE_DEVICES']") == "1"
    assert job("'_gpusession_boot' in sys.modules")
    pid = job("os.getpid()")
    eventually(lambda: [lease["pid"] for lease in desk.leases()] == [pid])
    assert job("acquire('2GiB').index") == 1
    assert [lease["memory"] for lease in desk.leases()] == [4 * GiB]


@pytest.mark.parametrize("code", [0, 3, 0xC0000005])
def test_run_exits_as_the_command_does(desk, code):
    script = f"import ctypes; print('out', flush=True); ctypes.windll.kernel32.ExitProcess({code})"
    done = desk.command("run", "--", sys.executable, "-c", script)
    assert done.returncode == code
    assert done.stdout == "out\n"
    assert "peak memory unknown" in done.stderr


def test_killing_the_wrapper_ends_the_command_with_the_lease(desk):
    job = desk.process(RUN)
    family = [job("os.getpid()"), job(START_A_SLEEPER)]
    assert all(map(psutil.pid_exists, family))
    job.kill()
    eventually(lambda: not any(map(psutil.pid_exists, family)), within=10)
    assert desk.leases() == []


def test_what_a_command_leaves_running_keeps_its_life_but_no_lease(desk):
    job = desk.process(RUN)
    sleeper = job(START_A_SLEEPER)
    job.start("sys.exit()")
    assert job.popen.wait(30) == 0
    assert desk.leases() == []
    assert psutil.pid_exists(sleeper)
    os.kill(sleeper, 9)


def test_the_wrapper_outlasts_ctrl_c(desk):
    interrupting = """if True:
        import signal, sys, threading, time
        from gpusession._cli import main

        def interrupt():
            while signal.getsignal(signal.SIGBREAK) == signal.SIG_DFL:
                time.sleep(0.01)
            signal.raise_signal(signal.SIGINT)
            print("interrupted", file=sys.stderr)

        threading.Thread(target=interrupt).start()
        sys.exit(main(["run", "--", *sys.argv[1:]]))
    """
    job = desk.process([sys.executable, "-c", interrupting])
    eventually(lambda: "interrupted" in job.said)
    job.start("sys.exit(7)")
    assert job.popen.wait(30) == 7


def test_a_batch_file_is_found_on_the_path(desk):
    (desk.folder / "train.bat").write_text("@echo %CUDA_VISIBLE_DEVICES%\n")
    path = f"{desk.folder};{os.environ['PATH']}"
    done = desk.command("run", "--devices", 1, "--", "train", PATH=path)
    assert done.returncode == 0
    assert done.stdout == "1\n"


def test_run_refuses_clearly(desk):
    assert desk.command("run", "--", "no-such-program").returncode == 127
    done = desk.command("run", "--strict", "--", sys.executable, "-c", "print('ran')")
    assert done.returncode == 125
    assert done.stdout == ""
    assert "--strict cannot work" in done.stderr
    assert "--mps" not in done.stderr


def test_status_shows_leases_and_the_queue(desk):
    holder = desk.holder("devices=0, label='first'")
    desk.waiter("devices=0, label='second'")
    report = json.loads(desk.command("status", "--json").stdout)
    [lease] = report["gpus"][0]["leases"]
    assert lease["pid"] == holder.popen.pid
    assert lease["used"] is None
    assert lease["user"] == os.environ["USERNAME"]
    assert [waiter["label"] for waiter in report["queue"]] == ["second"]
    page = desk.command("status").stdout
    for text in ("Stand-in 8G", "first", "Queue", "second"):
        assert text in page


def test_history_works_and_the_queue_says_that_it_does_not(desk):
    sleep = sys.executable, "-c", "import time; time.sleep(60)"
    assert desk.command("run", "--max-time", "1s", "--", *sleep).returncode == 124
    desk.holder("0.5")("dev.release()")
    jobs = json.loads(desk.command("history", "--json").stdout)["jobs"]
    assert [(job["kind"], job["state"]) for job in jobs] == [
        ("run", "timeout"),
        ("session", "done"),
    ]
    for command in (["submit", "--", *sleep], ["wait"]):
        done = desk.command(*command)
        assert done.returncode == 2
        assert "does not work on Windows" in done.stderr


def test_parking_says_that_it_needs_linux(desk):
    low = desk.command("run", "--priority", "low", "--", sys.executable, "-c", "pass")
    assert low.returncode == 0
    assert "parking needs Linux" in low.stderr
    for verb in ("park", "resume"):
        done = desk.command(verb, 1)
        assert done.returncode == 2
        assert "Parking needs Linux" in done.stderr
