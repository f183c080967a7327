"""A command under ``gpusession run`` cannot tell, but for its pin and its cap."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys

import psutil
import pytest

from gpusession._launch import naming
from testbed.lab import eventually
from testbed.standin import GiB

RUN = (sys.executable, "-m", "gpusession", "run")
COUNT_SIGNALS = """
import signal
received = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, frame: received.append(number))
"""


def python(code):
    return "--", sys.executable, "-c", code


def test_pipes_arguments_and_the_exit_code_pass_through(build):
    lab = build(2)
    script = 'cat; echo " $CUDA_VISIBLE_DEVICES $0 $1"; exit 7'
    done = lab.command("run", "--devices", "1", "--", "sh", "-c", script, "--mem", "--", stdin="in")
    assert (done.returncode, done.stdout) == (7, "in 1 --mem --\n")
    assert len(done.stderr.splitlines()) == 1
    assert lab.leases() == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGPIPE])
def test_death_by_a_signal_passes_through(build, number):
    assert build(1).command("run", "sh", "-c", f"kill -{int(number)} $$").returncode == -number


def test_the_shells_own_descriptors_and_a_script_without_a_first_line(build):
    lab = build(1)
    (script := lab.folder / "plain").write_text("cat <&5")
    script.chmod(0o755)
    line = f"{' '.join(RUN)} -- {script} 5<{script}"
    assert subprocess.run(line, shell=True, env=lab.env, capture_output=True).stdout == b"cat <&5"


def test_the_last_line_gives_the_peak_and_what_to_ask_for(build):
    work = "from testbed.capped import need; import time; need(4); time.sleep(0.2)"
    done = build(1).command("run", "--mem", "16G", *python(work))
    assert done.stderr.endswith("; peak 4.5 GiB of 16.0 GiB on GPU 0; next time ask for --mem 6G\n")
    blind = build(1, pids="hidden").command("run", "--mem", "16G", *python(work))
    assert "peak memory unknown" in blind.stderr


def test_a_job_that_runs_out_of_memory_unseen_is_told_what_to_ask_for(build):
    advice = ", but it ran out of memory; ask for --mem 6G\n"
    fail = "raise capped.OutOfMemoryError(capped.MESSAGE.format(10, 3))"
    at_once = python(f"from testbed import capped; {fail}")
    done = build(1).command("run", "--mem", "4G", *at_once)
    assert done.stderr.endswith(f"; no use of GPU 0 was seen{advice}")

    later = python(f"from testbed import capped; capped.need(1, seconds=1); {fail}")
    blind = build(1, pids="hidden").command("run", "--mem", "4G", *later)
    assert "peak memory unknown" in blind.stderr
    assert blind.stderr.endswith(advice)


def counting_signals(lab):
    """A command that notes its signals, and the idle shell by which `run` tells whom they reach."""
    job = lab.process(prefix=(*RUN, "--"))
    job(COUNT_SIGNALS)
    lab.wait_until_recorded(1)  # By then `run` has started both.
    [canary] = (child for child in psutil.Process(job.pid).children() if child.name() == "sh")
    return job, canary


def test_a_signal_to_the_group_arrives_once_on_a_busy_machine(build):
    job, canary = counting_signals(build(1))
    canary.suspend()
    eventually(lambda: canary.status() == psutil.STATUS_STOPPED)
    os.killpg(job.pid, signal.SIGTERM)
    job("time.sleep(0.3)")
    canary.resume()
    assert job("time.sleep(0.3); received") == [signal.SIGTERM]


def test_a_signal_arrives_once_whether_sent_to_the_wrapper_or_the_group(build):
    job, _ = counting_signals(build(1))
    expected = []
    for send in (os.killpg, os.kill):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            send(job.pid, number)
            expected.append(number)
            eventually(lambda: len(job("received")) >= len(expected))
            assert job("time.sleep(0.3); received") == expected


def test_the_lease_lasts_as_long_as_the_command_even_without_the_wrapper(build):
    lab = build(1)
    job = lab.process(prefix=(*RUN, "--mem", "0.6", "--"))
    pid = job("cuda.context(); os.getpid()")
    eventually(lambda: [lease["pid"] for lease in lab.leases()] == [pid])
    job.kill()
    waiter = lab.waiter("0.6")
    assert job("cuda.alloc(GiB) > 0")
    os.kill(pid, signal.SIGKILL)
    assert waiter.result() == 0


def test_a_background_process_that_is_left_behind_does_not_keep_the_lease(build):
    lab = build(1)
    pid = int(lab.command("run", "sh", "-c", "sleep 60 >/dev/null 2>&1 & echo $!").stdout)
    try:
        assert lab.holder("timeout=0")("dev.index") == 0
    finally:
        os.kill(pid, signal.SIGKILL)


def test_pdb_and_ctrl_c_in_a_terminal(build):
    lab = build(1)
    screen, terminal = pty.openpty()
    # Python would notice a signal that comes just before one long sleep only after it.
    code = "import time; breakpoint()\nprint('asleep' * 2); [time.sleep(0.1) for _ in range(600)]"
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    command = [
        "setsid",
        "--ctty",
        *RUN,
        *python(code.replace("breakpoint()", "import pdb; pdb.Pdb(nosigint=True).set_trace()")),
    ]
    with subprocess.Popen(command, env=lab.env, **streams) as job:
        os.close(terminal)
        shown = b""
        for words, keys in ((b"(Pdb)", b"6 * 7\n"), (b"42", b"c\n"), (b"asleepasleep", b"\x03")):
            while words not in shown:
                shown += os.read(screen, 4096)
            os.write(screen, keys)
        with contextlib.suppress(OSError):
            while more := os.read(screen, 4096):
                shown += more
        assert job.wait() == -signal.SIGINT
    os.close(screen)
    assert shown.count(b"KeyboardInterrupt") == 1


def test_ctrl_c_while_waiting_is_quiet(build):
    lab = build(1)
    lab.holder()
    job = lab.process(prefix=(*RUN, "--"))
    eventually(lambda: "waiting for" in job.said)
    job.signal(signal.SIGINT)
    assert job.process.wait() == -signal.SIGINT
    assert "Traceback" not in job.said
    assert lab.status()["queue"] == []


def test_the_users_own_sitecustomize_still_runs(build):
    lab = build(1)
    (lab.folder / "sitecustomize.py").write_text("MINE = 1")
    show = "import sitecustomize as s, sys; print(s.MINE, [p for p in sys.path if '_boot' in p])"
    path = f"{lab.folder}{os.pathsep}{lab.env['PYTHONPATH']}"
    assert lab.command("run", *python(show), PYTHONPATH=path).stdout == "1 []\n"


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--mem", "8", "--", "true"], 125, "'8GiB'"),
        (["--men", "8G", "--", "true"], 125, "--men"),
        (["--count", "two", "--", "true"], 125, "'two'"),
        (["--devices", "cuda:0", "--", "true"], 125, "cuda:0"),
        (["--timeout", "-1", "--", "true"], 125, "timeout"),
        (["--mem", "8G"], 125, "No command"),
        (["--", "pyhton", "train.py"], 127, "pyhton: command not found"),
        (["--", "train.py"], 127, "`python` before it"),
        (["--", __file__], 126, "not executable"),
        (["--", "/"], 126, "not executable"),
    ],
)
def test_a_mistake_gets_one_line_before_any_waiting(build, arguments, code, words):
    lab = build(1)
    lab.holder()
    done = lab.command("run", *arguments, timeout=30)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (code, "", 1)
    assert words in done.stderr


def test_no_room_in_time_is_our_own_failure(build):
    lab = build(1)
    lab.holder()
    assert lab.command("run", "--timeout", "0", "true").returncode == 125


def test_a_script_that_acquires_under_run_takes_a_part_of_the_lease(build):
    lab = build(1)
    job = lab.process(prefix=(*RUN, "--mem", "8G", "--"))
    assert job("acquire(timeout=0).memory") == 8 * GiB
    [lease] = lab.leases()
    assert (lease["label"], len(lease["parts"])) == (
        f"{os.path.basename(sys.executable)} puppet.py",
        1,
    )
    helpers = psutil.Process(job.pid).children()
    job.start("os._exit(0)").process.wait()
    assert not any(helper.is_running() for helper in helpers)


def test_a_script_that_starts_cuda_before_it_acquires_does_not_wait_for_itself(build):
    job = build(1).process(prefix=(*RUN, "--mem", "8G", "--"))
    assert job("cuda.context(); cuda.alloc(5 * GiB); acquire('8G', timeout=5).memory") == 8 * GiB


def test_a_scripts_own_redirections_do_not_close_the_lease(build):
    lab = build(1)
    script = "exec 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&-; echo ready >&2; sleep 60"
    job = lab.process(prefix=(*RUN, "sh", "-c", script))
    eventually(lambda: "ready" in job.said)
    job.kill()
    assert len(lab.leases()) == 1


@pytest.mark.parametrize(
    ("words", "warned"),
    [
        (["env", "PYTHONPATH=.", "true"], True),
        ([sys.executable, "-uI", "-c", ""], True),
        ([sys.executable, "-c", "", "-I"], False),
    ],
)
def test_a_command_that_drops_the_caps_is_told(build, words, warned):
    done = build(1).command("run", "--", *words)
    assert (done.returncode, "will not be capped" in done.stderr) == (0, warned)
    assert "GPU 0" in done.stderr.splitlines()[-1]


def test_the_c_locale_is_left_as_it_was(build):
    lab = build(1)
    lab.env = {name: value for name, value in lab.env.items() if not name.startswith("LC_")}
    assert lab.command("run", "sh", "-c", "echo $LC_CTYPE", LANG="C").stdout == "\n"


def test_the_advice_is_never_more_than_the_card(build):
    work = "from testbed.capped import *\n"
    work += "cuda.context(); cuda.alloc(21 * GiB); wait_until_measured(); time.sleep(0.2)"
    assert "--mem all" in build(1).command("run", *python(work)).stderr


@pytest.mark.parametrize(
    ("script", "how"),
    [
        ("true", "finished"),
        ("exit 3", "exited with code 3"),
        ("kill -9 $$", "was killed by SIGKILL"),
    ],
)
def test_the_last_line_says_how_when_and_where_it_ended(build, script, how):
    done = build(2).command("run", "--devices", "1", "--timeout", "2h", "sh", "-c", script)
    when = r"at \d{4}-\d\d-\d\d \d\d:\d\d:\d\d, after \d+s"
    assert re.fullmatch(f"gpusession: the command {how} {when}; .*GPU 1.*\n", done.stderr)


@pytest.mark.parametrize(
    ("words", "label"),
    [
        ("python -m pkg.train --data x.py", "python -m pkg.train"),
        ("env A=1 python t.py", "python t.py"),
        ("nice -n 5 env KEY=secret.py /usr/bin/bash ./go.sh", "bash go.sh"),
        ("torchrun --nproc-per-node 2 -m pkg.train", "torchrun -m pkg.train"),
        ("python train.py -m secret", "python train.py"),
        ("./solver -m secret --config=a.py", "solver"),
    ],
)
def test_a_command_is_named_after_its_script_or_module(words, label):
    assert naming.label(words.split()) == label


def test_a_job_that_leaves_its_gpu_is_named_and_strict_ends_it(build):
    lab = build(2)
    lab.holder("devices=[0]")
    stray = ("--devices", "1", "--", "env", "CUDA_VISIBLE_DEVICES=0")
    job = lab.process(prefix=(*RUN, *stray))
    job("cuda.context()")
    eventually(lambda: "strayed to GPU 0" in job.said)
    assert [lease["strayed"] for lease in lab.leases()] == [[], [0]]
    assert "has strayed to GPU 0" in lab.command("status").stdout
    job.start("sys.exit()").process.wait()
    assert "strayed to GPU 0" in job.said.splitlines()[-1]

    strict = lab.process(prefix=(*RUN, "--strict", *stray))
    assert strict.start("cuda.context()").process.wait() == -signal.SIGTERM
    assert "It is ended, as --strict asks" in strict.said


def test_a_descendant_with_a_lease_of_its_own_has_not_strayed(build):
    job = build(2, linger=0.2).holder("devices=[0]")
    job("list(gpusession.Executor().map(lambda _: (cuda.context(), time.sleep(0.6)), range(3)))")
    assert "strayed" not in job.said
